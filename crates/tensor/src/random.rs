//! Random numbers that depend on a seed and on each element's index, and never on the layout.

use std::convert::Infallible;

use meshloom_ir::splitmix;
use meshloom_ir::{BinaryOp, Builder, Composite, DType, Op, Shape, Type, UnaryOp, Value};
use meshloom_runtime::{Region, for_each_run};

use crate::flatten::Ancestry;
use crate::tensor::{Checked, State, tick};
use crate::trace::{Iteration, enclosing_loops};
use crate::{Tensor, Tree};

/// Draws initial weights in `f32`. Each device later computes only its own part of them.
///
/// In the body of a [`scan`](crate::scan), a generator from outside it draws anew in each iteration.
#[derive(Clone, Debug)]
pub struct Rng {
    seed: u64,
    drawn: u64,
    /// When it was made, on the [`tick`] clock.
    born: u64,
}

impl Rng {
    /// A generator whose draws `seed` decides.
    pub fn new(seed: u64) -> Self {
        Self { seed, drawn: 0, born: tick() }
    }

    /// Normal values of mean 0 and standard deviation `deviation`.
    #[track_caller]
    pub fn normal(&mut self, shape: impl Into<Shape>, deviation: f64) -> Tensor {
        if let Some(key) = self.key_in_loop() {
            return key.normal(shape) * deviation;
        }
        Self::from_bits(self.next_seed(), shape, move |bits| {
            // The Box-Muller transform, of a uniform number from each half of the bits.
            let radius = (-2.0 * (1.0 - unit(bits)).ln()).sqrt();
            radius * (std::f32::consts::TAU * unit(bits << 32)).cos() * deviation as f32
        })
    }

    /// Uniform values between `-bound` and `bound`.
    #[track_caller]
    pub fn uniform(&mut self, shape: impl Into<Shape>, bound: f64) -> Tensor {
        if let Some(key) = self.key_in_loop() {
            return (key.uniform(shape) * 2 - 1) * bound;
        }
        Self::uniform_from(self.next_seed(), shape, bound)
    }

    /// Like [`uniform`](Self::uniform), in a form that other tools can reproduce: element `i` is
    /// `(2u - 1) * bound`, where `u` is the top 24 bits of output `i` of SplitMix64 from `seed`,
    /// divided by 2²⁴.
    #[track_caller]
    pub fn uniform_from(seed: u64, shape: impl Into<Shape>, bound: f64) -> Tensor {
        Self::from_bits(seed, shape, move |bits| {
            ((2.0 * f64::from(unit(bits)) - 1.0) * bound) as f32
        })
    }

    /// The key of the next draw, if that is in the body of a loop which began after this generator
    /// was made. Data that is drawn on the host would be the same in every iteration.
    #[track_caller]
    fn key_in_loop(&mut self) -> Option<Key> {
        let innermost = enclosing_loops().pop()?;
        if innermost.start < self.born {
            return None;
        }
        Some(Key::new(self.next_seed()).per_iteration())
    }

    fn next_seed(&mut self) -> u64 {
        self.drawn += 1;
        splitmix::output(splitmix::output(self.seed, 0), self.drawn)
    }

    #[track_caller]
    fn from_bits(
        seed: u64,
        shape: impl Into<Shape>,
        value: impl Fn(u64) -> f32 + Send + Sync + 'static,
    ) -> Tensor {
        let ty = Type::new(DType::F32, shape);
        let whole: Vec<_> = ty.shape.iter().map(|&size| 0..size).collect();
        Tensor::deferred(ty, move |region: &Region, out: &mut [u8]| {
            let Ok(()) = for_each_run(&whole, region, region, |first, at, length| {
                let slots = &mut out.as_chunks_mut().0[at..at + length];
                for (slot, index) in slots.iter_mut().zip(first as u64..) {
                    *slot = value(splitmix::output(seed, index)).to_le_bytes();
                }
                Ok::<_, Infallible>(())
            });
            Ok(())
        })
    }
}

/// A number from 0 to below 1, from the top 24 bits, which is all that an `f32` holds.
fn unit(bits: u64) -> f32 {
    (bits >> 40) as f32 / (1 << 24) as f32
}

/// The state of random numbers inside a step. It is made of tensors, so a new key never
/// recompiles, and recomputation replays the same draws.
///
/// A key always gives the same values. Keep one in the step's state, and [`split`](Self::split) it.
#[derive(Clone, Debug, Tree)]
pub struct Key {
    high: Tensor,
    low: Tensor,
}

impl Key {
    /// The key of `seed`.
    pub fn new(seed: u64) -> Self {
        Self { high: Tensor::scalar((seed >> 32) as u32), low: Tensor::scalar(seed as u32) }
    }

    /// Moves this key on, and returns another that is independent of it. In the body of a
    /// [`scan`](crate::scan), the returned key is [new in each iteration](Self::per_iteration).
    #[must_use]
    #[track_caller]
    pub fn split(&mut self) -> Self {
        // Two indices that a caller's own `fold_in`, which counts from 0, will not reach.
        let drawn = self.per_iteration().fold_in(u32::MAX);
        *self = self.fold_in(u32::MAX - 1);
        drawn
    }

    /// An independent key for each `index`.
    #[must_use]
    #[track_caller]
    pub fn fold_in(&self, index: u32) -> Self {
        let [high, low] = Tensor::apply_many("fold_in", &[&self.high, &self.low], |b, key| {
            let index = b.scalar(DType::U32, index);
            Ok(derive_key(b, key, FOLD_IN_ROWS, index))
        });
        Self { high, low }
    }

    /// In the body of a [`scan`](crate::scan), an independent key for each iteration, and elsewhere
    /// this key. A key that comes from the loop's state or rows is the caller's to vary, and stays
    /// as it is.
    ///
    /// Code that counts its draws in a Rust variable needs this, since a loop's body runs only once
    /// in Rust. The iteration is a value in the graph, so the backward pass draws the same.
    #[must_use]
    #[track_caller]
    pub fn per_iteration(&self) -> Self {
        let mut key = self.clone();
        for iteration in enclosing_loops() {
            if self.varies_with(&iteration) {
                continue;
            }
            let operands = [&key.high, &key.low, &iteration.index];
            let [high, low] = Tensor::apply_many("per_iteration", &operands, |b, x| {
                let index = b.convert(x[2], DType::U32);
                Ok(derive_key(b, &x[..2], ITERATION_ROWS, index))
            });
            key = Self { high, low };
        }
        key
    }

    /// The two words, as operands of an op that draws from it.
    pub(crate) fn words(&self) -> [&Tensor; 2] {
        [&self.high, &self.low]
    }

    /// Whether the key is computed from the state or the rows of a loop.
    fn varies_with(&self, iteration: &Iteration) -> bool {
        let mut pending = vec![self.high.clone(), self.low.clone()];
        while !pending.is_empty() {
            // A failed key fails whatever is drawn from it, so the answer does not matter.
            let Ok(ancestors) = Ancestry::of(&pending, Some(iteration.start)) else { return false };
            pending.clear();
            for leaf in ancestors.leaves.iter().filter(|leaf| leaf.0.born > iteration.start) {
                match &*leaf.state() {
                    State::Argument(None) => return true,
                    // The argument of a gradient within the loop stands for another tensor.
                    State::Argument(Some(outer)) => pending.push(outer.clone()),
                    _ => {}
                }
            }
        }
        false
    }

    /// Uniform `f32` values from 0 to below 1.
    #[track_caller]
    pub fn uniform(&self, shape: impl Into<Shape>) -> Tensor {
        Tensor::apply("uniform", &[&self.high, &self.low], |b, key| uniform(b, key, &shape.into()))
    }

    /// Standard normal `f32` values.
    #[track_caller]
    pub fn normal(&self, shape: impl Into<Shape>) -> Tensor {
        Tensor::apply("normal", &[&self.high, &self.low], |b, key| {
            // Half a step keeps the values symmetric, and off the poles at -1 and 1.
            let unit = uniform(b, key, &shape.into())?;
            let wide = b.with_scalar(BinaryOp::Mul, unit, 2);
            let centred = b.with_scalar(BinaryOp::Sub, wide, 1.0 - 0.5f64.powi(24));
            let normal = b.unary(UnaryOp::ErfInv, centred);
            Ok(b.with_scalar(BinaryOp::Mul, normal, std::f64::consts::SQRT_2))
        })
    }
}

/// The counters from which derived keys take their two halves. The rows of a draw count up from
/// zero, so no draw uses these.
const FOLD_IN_ROWS: [u32; 2] = [u32::MAX, u32::MAX - 1];
const ITERATION_ROWS: [u32; 2] = [u32::MAX - 2, u32::MAX - 3];

fn derive_key(b: &mut Builder, key: &[Value], rows: [u32; 2], index: Value) -> [Value; 2] {
    rows.map(|row| {
        let row = b.scalar(DType::U32, row);
        b.op(Op::Composite(Composite::Threefry), &[key[0], key[1], row, index])
    })
}

/// Uniform values from the top 24 of the random bits, which is all that an `f32` holds.
fn uniform(b: &mut Builder, key: &[Value], shape: &[usize]) -> Checked {
    let bits = bits(b, key, shape)?;
    let top = b.with_scalar(BinaryOp::ShiftRightLogical, bits, 8);
    let top = b.convert(top, DType::F32);
    Ok(b.with_scalar(BinaryOp::Mul, top, 0.5f64.powi(24)))
}

/// A random `u32` for each element, from the two words of a key.
///
/// The counters are an element's row and its index within the row, so microbatches of rows draw
/// what the whole batch would.
pub(crate) fn bits(b: &mut Builder, key: &[Value], shape: &[usize]) -> Checked {
    let ty = Type::new(DType::U32, shape);
    ty.check().map_err(|error| error.to_string())?;
    if shape.iter().skip(1).product::<usize>() > 1 << 32 {
        return Err("a row of random numbers has at most 2^32 elements".into());
    }
    let zeros = b.full(ty.clone(), 0);
    let mut row = zeros;
    let mut column = zeros;
    for (dim, &size) in shape.iter().enumerate() {
        let index = b.op(Op::Iota { ty: ty.clone(), dim }, &[]);
        match dim {
            0 => row = index,
            1 => column = index,
            _ => {
                let scaled = b.with_scalar(BinaryOp::Mul, column, size);
                column = b.add(scaled, index);
            }
        }
    }
    let operands = [b.broadcast(key[0], shape, &[]), b.broadcast(key[1], shape, &[]), row, column];
    Ok(b.op(Op::Composite(Composite::Threefry), &operands))
}
