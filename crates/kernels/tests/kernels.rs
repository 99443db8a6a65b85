//! Every instruction set of this machine against naive loops in `f64`.

use meshloom_kernels::*;

fn noise(len: usize, seed: usize) -> Vec<f32> {
    let hash = |i: usize| ((i + seed * 7919) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (0..len).map(|i| (hash(hash(i) as usize >> 33) >> 40) as f32 / 8_388_608.0 - 1.0).collect()
}

#[track_caller]
fn assert_close(isa: Isa, got: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    for (index, (&got, &expected)) in got.iter().zip(expected).enumerate() {
        let got = f64::from(got);
        let close = got == expected || (got - expected).abs() <= tolerance * (1.0 + expected.abs());
        assert!(close, "{}: element {index} is {got}, not {expected}", isa.name());
    }
}

fn apply(isa: Isa, routine: Routine, operands: &[&[f32]]) -> Vec<f32> {
    let mut out = vec![0.0; operands[0].len()];
    let words: Vec<_> = operands.iter().map(|o| Words::Each(bytemuck::cast_slice(o))).collect();
    routine.apply(isa, &words, bytemuck::cast_slice_mut(&mut out));
    out
}

#[test]
fn products_in_every_layout() {
    let shapes = [
        [1, 1, 1],
        [3, 0, 5],
        [8, 32, 64],
        [17, 800, 50],
        [140, 9, 131],
        [1030, 3, 17],
        [9, 770, 200],
    ];
    for [m, k, n] in shapes {
        let a = noise(2 * m * k, 1);
        let b = noise(2 * k * n, 2);
        let old = noise(m * n, 3);
        for (layout, sa) in [[k, 1], [1, m], [2 * k, 2]].into_iter().enumerate() {
            for (other, sb) in [[n, 1], [1, k], [0, 2]].into_iter().enumerate() {
                let addends = [
                    (Addend::Zero, None),
                    (Addend::Output, Some(n)),
                    (Addend::Matrix(Matrix::strided(&old, [m, n], [0, 1])), Some(0)),
                ];
                let (addend, stride) = addends[(layout + other) % 3];
                let element = |i: usize, j: usize| {
                    let term =
                        |p: usize| f64::from(a[i * sa[0] + p * sa[1]] * b[p * sb[0] + j * sb[1]]);
                    0.5 * (0..k).map(term).sum::<f64>()
                        + stride.map_or(0.0, |s| old[i * s + j].into())
                };
                let expected: Vec<_> = (0..m * n).map(|at| element(at / n, at % n)).collect();
                let gemm =
                    Gemm::new(Matrix::strided(&a, [m, k], sa), Matrix::strided(&b, [k, n], sb));
                for isa in Isa::available() {
                    let mut c = old.clone();
                    let mut visits = vec![0; m * n];
                    let out = MatrixMut::new(&mut c, [m, n]);
                    gemm.scaled(0.5).plus(addend).run_with(isa, out, &mut |rows, cols| {
                        for i in rows {
                            for j in cols.clone() {
                                visits[i * n + j] += 1;
                            }
                        }
                    });
                    assert_close(isa, &c, &expected, 2e-5);
                    assert!(visits.iter().all(|&count| count == 1));
                }
            }
        }
    }
}

#[test]
fn functions_meet_their_stated_accuracy() {
    type Exact = fn(f64) -> f64;
    let cases: [(Routine, Exact, f64); 5] = [
        (Routine::Exp, f64::exp, 2.0),
        (Routine::Log, f64::ln, 2.0),
        (Routine::Tanh, f64::tanh, 4.0),
        (Routine::Sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 4.0),
        (Routine::Erf, libm::erf, 4.0),
    ];
    let sweep = (0..=u32::MAX).step_by(40_009).map(f32::from_bits);
    let inputs: Vec<_> =
        sweep.chain([-0.0, f32::INFINITY, f32::NEG_INFINITY, 88.7, -103.0]).collect();
    for isa in Isa::available() {
        for (routine, exact, ulps) in cases {
            for (x, got) in inputs.iter().zip(apply(isa, routine, &[&inputs])) {
                let exact = exact(f64::from(*x));
                let nearest = exact as f32;
                let ulp = f64::from(nearest.abs().next_up() - nearest.abs());
                let same = got == nearest || (got.is_nan() && exact.is_nan());
                let close = same || (f64::from(got) - exact).abs() <= ulps * ulp;
                assert!(close, "{}: {routine:?}({x:e}) is {got:e}, not {exact:e}", isa.name());
            }
        }
    }
}

#[test]
fn activations_and_their_slopes() {
    type Exact = fn(f64) -> f64;
    let cases: [(Routine, Routine, Exact); 3] = [
        (Routine::Silu, Routine::SiluBackward, |x| x / (1.0 + (-x).exp())),
        (Routine::Gelu, Routine::GeluBackward, |x| 0.5 * x * (1.0 + libm::erf(x / 2f64.sqrt()))),
        (Routine::GeluTanh, Routine::GeluTanhBackward, |x| {
            0.5 * x * (1.0 + (0.797_884_560_8 * (x + 0.044_715 * x.powi(3))).tanh())
        }),
    ];
    let x: Vec<_> = (-900..900).map(|i| (i as f32 / 200.0).powi(3)).collect();
    for isa in Isa::available() {
        for (forward, backward, exact) in cases {
            let values: Vec<_> = x.iter().map(|&x| exact(x.into())).collect();
            assert_close(isa, &apply(isa, forward, &[&x]), &values, 5e-7);
            let slope = |x: f64| (exact(x + 1e-5) - exact(x - 1e-5)) / 1e-5;
            let slopes: Vec<_> = x.iter().map(|&x| slope(x.into())).collect();
            assert_close(isa, &apply(isa, backward, &[&x, &vec![2.0; x.len()]]), &slopes, 3e-6);
        }
    }
}

#[test]
fn threefry_gives_the_published_answer() {
    for isa in Isa::available() {
        let key = [0x1319_8a2e, 0x0370_7344].map(Words::All);
        let mut out = [0; 40];
        let operands = [key[0], key[1], Words::Each(&[0x243f_6a88; 40]), Words::All(0x85a3_08d3)];
        Routine::Threefry.apply(isa, &operands, &mut out);
        assert_eq!(out, [0xc492_3a9c ^ 0x483d_f7a0; 40]);
    }
}

#[test]
fn reductions() {
    for isa in Isa::available() {
        let tenths = vec![0.1; 1_000_003];
        assert_close(isa, &[sum(isa, &tenths) as f32], &[100_000.3], 4e-7);
        let mut x: Vec<_> = noise(5003, 1).iter().map(|x| 90.0 * x).collect();
        let exact = x.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
        assert_close(isa, &[log_sum_exp(isa, &x)], &[exact], 1e-7);
        assert_eq!(log_sum_exp(isa, &[]), f32::NEG_INFINITY);
        assert_eq!(max(isa, &x), x.iter().copied().fold(f32::MIN, f32::max));
        assert_eq!(max(isa, &[-3.0, -2.0]), -2.0);
        x[77] = -f32::NAN;
        assert!(max(isa, &x).is_nan() && log_sum_exp(isa, &x).is_nan());
    }
}

/// The slope of `function` along each element of `at`.
fn slopes(at: &[f32], function: impl Fn(&[f64]) -> f64) -> Vec<f64> {
    let mut point = widen(at);
    let centre = function(&point);
    let slope = |index: usize| {
        point[index] += 1e-7;
        let moved = function(&point);
        point[index] = at[index].into();
        (moved - centre) / 1e-7
    };
    (0..at.len()).map(slope).collect()
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&x| x.into()).collect()
}

fn weigh(values: &[f64], weights: &[f32]) -> f64 {
    values.iter().zip(weights).map(|(value, &weight)| value * f64::from(weight)).sum()
}

#[test]
fn norms_and_their_gradients() {
    let [x, scale, dy] = [1, 2, 3].map(|seed| noise(77, seed));
    for centred in [true, false] {
        let exact = |x: &[f64], scale: &[f64]| -> Vec<f64> {
            let mean = if centred { x.iter().sum::<f64>() / 77.0 } else { 0.0 };
            let deviation =
                (x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / 77.0 + 1e-3).sqrt();
            let shift = if centred { 0.5 } else { 0.0 };
            x.iter().zip(scale).map(|(x, scale)| (x - mean) / deviation * scale + shift).collect()
        };
        for isa in Isa::available() {
            let [mut y, mut dx, mut dscale, mut dshift] = [[0.0; 77]; 4];
            let moments = norm(isa, &x, &scale, centred.then_some(&[0.5; 77]), 1e-3, &mut y);
            assert_close(isa, &y, &exact(&widen(&x), &widen(&scale)), 1e-6);
            norm_backward(
                isa,
                [&x, &scale, &dy],
                moments,
                centred,
                [&mut dx, &mut dscale, &mut dshift],
            );
            assert_close(isa, &dx, &slopes(&x, |x| weigh(&exact(x, &widen(&scale)), &dy)), 1e-5);
            assert_close(
                isa,
                &dscale,
                &slopes(&scale, |s| weigh(&exact(&widen(&x), s), &dy)),
                1e-5,
            );
            assert_eq!(dshift[..], dy);
        }
    }
}

#[test]
#[expect(deprecated, reason = "the short form is kept, and runs the general kernel")]
fn attention_and_its_gradients_ignore_unseen_keys() {
    const SHAPE: [usize; 2] = [35, 3];
    const LEN: usize = 35 * 3;
    let limits: Vec<i32> = (-1..34).collect();
    let [q, mut k, mut v, d_out] = [1, 2, 3, 4].map(|seed| noise(LEN, seed));
    k[LEN - 6..].fill(f32::NAN);
    v[LEN - 6..].fill(f32::NAN);
    let exact = |q: &[f64], k: &[f64], v: &[f64]| -> Vec<f64> {
        let row = |s: usize| {
            let score = |t: usize| 0.7 * (0..3).map(|d| q[3 * s + d] * k[3 * t + d]).sum::<f64>();
            let weights: Vec<_> = (0..limits[s].max(0) as usize).map(|t| score(t).exp()).collect();
            let total: f64 = weights.iter().sum();
            [0, 1, 2].map(|d| {
                weights.iter().enumerate().map(|(t, w)| w / total * v[3 * t + d]).sum::<f64>()
            })
        };
        (0..35).flat_map(row).collect()
    };
    let [wq, wk, wv] = [&q, &k, &v].map(|m| widen(m));
    let expected = [
        exact(&wq, &wk, &wv),
        slopes(&q, |q| weigh(&exact(q, &wk, &wv), &d_out)),
        slopes(&k, |k| weigh(&exact(&wq, k, &wv), &d_out)),
        slopes(&v, |v| weigh(&exact(&wq, &wk, v), &d_out)),
    ];
    let [queries, keys, values, d_out] = [&q, &k, &v, &d_out].map(|m| Matrix::new(m, SHAPE));
    let attention = meshloom_kernels::Attention { keys, values, limits: &limits, scale: 0.7 };
    for isa in Isa::available() {
        let [mut out, mut dq, mut dk, mut dv] = [[9.0; LEN]; 4];
        let mut lse = [9.0; 35];
        let head = Queries {
            queries,
            out: MatrixMut::new(&mut out, SHAPE),
            lse: MatrixMut::new(&mut lse, [35, 1]),
        };
        attention.forward(isa, std::iter::once(head));
        assert_eq!(lse[..2], [f32::NEG_INFINITY; 2]);
        let [d_queries, d_keys, d_values] =
            [&mut dq, &mut dk, &mut dv].map(|m| MatrixMut::new(m, SHAPE));
        let lse = Matrix::new(&lse, [35, 1]);
        let head = QueryGradients { queries, out: Matrix::new(&out, SHAPE), lse, d_out, d_queries };
        attention.backward(isa, std::iter::once(head), d_keys, d_values);
        for (got, expected) in [out, dq, dk, dv].iter().zip(&expected) {
            assert_close(isa, got, expected, 1e-5);
        }
    }
}

#[test]
fn windows_over_whole_and_partial_chunks_of_channels() {
    for (channels, members) in [(5, 3), (64, 9), (150, 300), (70, 0)] {
        // Whole numbers, so that maxima have ties.
        let x: Vec<_> =
            noise(2 * members * channels, 1).iter().map(|x| (4.0 * x).floor()).collect();
        let weights = noise(x.len(), 2);
        let amounts = noise(channels, 3);
        let places: Vec<_> = (0..members).map(|member| 2 * member * channels).collect();
        let by_channel = |start: f64, step: &dyn Fn(f64, usize) -> f64| -> Vec<f64> {
            let total =
                |channel| places.iter().fold(start, |total, place| step(total, place + channel));
            (0..channels).map(total).collect()
        };
        let maxima = by_channel(f64::NEG_INFINITY, &|most, at| most.max(x[at].into()));
        let mut scattered = vec![0.0; x.len()];
        for channel in 0..channels {
            let mut candidates = places.iter().map(|place| place + channel);
            if let Some(first) = candidates.find(|&at| f64::from(x[at]) == maxima[channel]) {
                scattered[first] = f64::from(amounts[channel]);
            }
        }

        let window = Window::new(&x, &places);
        for isa in Isa::available() {
            let mut out = vec![7.0; channels];
            window.max(isa, &mut out);
            assert_close(isa, &out, &maxima, 0.0);
            window.min(isa, &mut out);
            assert_close(
                isa,
                &out,
                &by_channel(f64::INFINITY, &|least, at| least.min(x[at].into())),
                0.0,
            );
            window.sum(isa, &mut out);
            assert_close(isa, &out, &by_channel(0.0, &|sum, at| sum + f64::from(x[at])), 0.0);
            window.dot(isa, Window::new(&weights, &places), &mut out);
            assert_close(
                isa,
                &out,
                &by_channel(0.0, &|sum, at| sum + f64::from(x[at] * weights[at])),
                1e-4,
            );
            let mut totals = vec![0.0; x.len()];
            window.scatter_to_choice(isa, |choice, next| choice >= next, &amounts, &mut totals);
            assert_close(isa, &totals, &scattered, 0.0);
        }
    }
}
