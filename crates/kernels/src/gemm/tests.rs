//! Every kind of element and layout, by every method, against a naive loop in `f64`.

use pulp::Simd;

use super::arithmetic::Arithmetic;
use super::pack::Word;
use super::{Addend, Factor, Gemm, blocked};
use crate::{Element, Isa, MatrixMut};

/// What `vdpbf16ps` does, in plain code, so that its packing and blocking are tested everywhere.
#[derive(Clone, Copy)]
struct EmulatedPairs;

type Lanes = <pulp::Scalar512b as Simd>::f32s;

impl Arithmetic for EmulatedPairs {
    type Simd = pulp::Scalar512b;
    const WORD: Word = Word::Bf16Pair;

    fn simd(self) -> Self::Simd {
        pulp::Scalar512b
    }

    fn multiply_add(self, a: Lanes, b: Lanes, sums: Lanes) -> Lanes {
        let [a, b] = [a, b].map(bytemuck::cast::<_, [u32; 16]>);
        let mut sums: [f32; 16] = bytemuck::cast(sums);
        let low = |word: u32| f32::from_bits(word << 16);
        let high = |word: u32| f32::from_bits(word & 0xffff_0000);
        for lane in 0..16 {
            sums[lane] += high(a[lane]) * high(b[lane]) + low(a[lane]) * low(b[lane]);
        }
        bytemuck::cast(sums)
    }
}

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed >> 33) as usize % limit
    }

    fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }

    /// One to three sizes whose product is `len`.
    fn factors_of(&mut self, len: usize) -> Vec<usize> {
        let mut sizes = vec![len];
        for _ in 0..self.pick(&[0, 0, 1, 2]) {
            let last = sizes.pop().unwrap();
            let divisors: Vec<_> = (1..=last.max(1)).filter(|d| last.is_multiple_of(*d)).collect();
            let divisor = self.pick(&divisors);
            sizes.extend([divisor, last / divisor]);
        }
        sizes
    }
}

/// A factor with its dimensions in any order in memory, with gaps, and some of them backwards.
struct Tensor {
    element: Element,
    floats: Vec<f32>,
    halves: Vec<half::bf16>,
    first: usize,
    shape: Vec<usize>,
    strides: Vec<isize>,
    row_dims: usize,
}

impl Tensor {
    fn random(random: &mut Random, rows: usize, cols: usize) -> Self {
        let mut shape = random.factors_of(rows);
        let row_dims = shape.len();
        shape.extend(random.factors_of(cols));
        let mut unplaced: Vec<_> = (0..shape.len()).collect();
        let mut strides = vec![0; shape.len()];
        let mut first = random.below(2);
        let mut span = random.pick(&[1, 1, 1, 2]);
        while !unplaced.is_empty() {
            let dim = unplaced.swap_remove(random.below(unplaced.len()));
            strides[dim] = span as isize;
            let is_innermost = dim + 1 == row_dims || dim + 1 == shape.len();
            if !is_innermost && random.below(3) == 0 {
                strides[dim] *= -1;
                first += span * shape[dim].saturating_sub(1);
            }
            span = span * shape[dim].max(1) + random.pick(&[0, 0, 1]);
        }
        let floats: Vec<_> = (0..=span).map(|_| random.below(20_001) as f32 / 1e4 - 1.0).collect();
        let halves = floats.iter().copied().map(half::bf16::from_f32).collect();
        let element =
            random.pick(&[Element::F32, Element::Bf16, Element::Bf16, Element::F32AsBf16]);
        Self { element, floats, halves, first, shape, strides, row_dims }
    }

    fn factor(&self) -> Factor<'_> {
        let data = match self.element {
            Element::Bf16 => self.halves.as_ptr().wrapping_add(self.first).cast(),
            _ => self.floats.as_ptr().wrapping_add(self.first).cast(),
        };
        // SAFETY: `values` reads the same places with bounds checks.
        unsafe { Factor::from_raw(data, self.element, &self.shape, &self.strides, self.row_dims) }
    }

    /// Its elements in row-major order.
    fn values(&self) -> Vec<f64> {
        let value = |mut index: usize| {
            let mut at = self.first as isize;
            for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
                at += (index % size) as isize * stride;
                index /= size;
            }
            match self.element {
                Element::F32 => f64::from(self.floats[at as usize]),
                _ => f64::from(self.halves[at as usize]),
            }
        };
        (0..self.shape.iter().product()).map(value).collect()
    }
}

#[test]
fn products_of_any_elements_in_any_layout() {
    let shapes = [
        [1, 1, 1],
        [6, 0, 4],
        [1, 198, 135],
        [4, 130, 64],
        [12, 63, 64],
        [18, 1560, 102],
        [140, 18, 132],
        [1036, 12, 18],
    ];
    let mut random = Random(0);
    for case in 0..40 * shapes.len() {
        let [m, k, n] = shapes[case % shapes.len()];
        let a = Tensor::random(&mut random, m, k);
        let b = Tensor::random(&mut random, k, n);
        let [a_values, b_values] = [a.values(), b.values()];
        // Threads take rectangles, and a padded product only the first terms.
        let rows = random.below(m.min(3))..m;
        let cols = random.below(n.min(3))..n;
        let terms = 0..k - random.below(2).min(k);
        let mut expected = Vec::new();
        for row in rows.clone() {
            for col in cols.clone() {
                let product = |term| a_values[row * k + term] * b_values[term * n + col];
                expected.push(1.0 + 0.5 * terms.clone().map(product).sum::<f64>());
            }
        }

        let left = a.factor().block(rows.clone(), terms.clone());
        let right = b.factor().block(terms, cols.clone());
        let gemm = Gemm::of_factors(left, right).scaled(0.5).plus(Addend::Output);
        let check = |method: &str, run: &dyn Fn(MatrixMut<'_>)| {
            let mut c = vec![1.0; expected.len()];
            run(MatrixMut::new(&mut c, [rows.len(), cols.len()]));
            for (found, expected) in c.into_iter().zip(&expected) {
                let error = (f64::from(found) - expected).abs();
                assert!(error < 1e-4, "case {case}, {method}: {found} is not {expected}");
            }
        };
        for isa in Isa::available() {
            check(isa.name(), &|c| gemm.run(isa, c));
            if a.element != Element::F32 && b.element != Element::F32 {
                check("pairs", &|c| {
                    blocked::multiply::<_, 8>(EmulatedPairs, isa, &gemm, &c, &mut |_, _| {})
                });
            }
        }
    }
}
