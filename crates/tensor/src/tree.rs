//! Structures of tensors: models, optimizer state, batches.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display, Write};

use meshloom_ir::{DType, Real};
use meshloom_mesh::Mesh;

pub use crate::Tensor;
use crate::{Layout, Result, evaluate, trace};

/// Tensors and plain fields in a fixed order. Derive it with `#[derive(Clone, Tree)]`.
///
/// Each tensor has a path such as `blocks.3.up.weight`, which names it in layouts, pipeline cuts,
/// checkpoints and errors. A weight that is used twice is stored once.
pub trait Tree: Clone {
    /// Shows `visitor` everything that the tree holds.
    fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>);

    /// Calls `change` on each tensor, in the order of [`visit`](Self::visit).
    fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor));

    /// The tensors, in order.
    fn tensors(&self) -> Vec<&Tensor> {
        let mut tensors = Vec::new();
        self.visit(&mut tensors);
        tensors
    }

    /// The tensors with their paths.
    fn named_tensors(&self) -> Vec<(String, &Tensor)> {
        let mut named = Named::default();
        self.visit(&mut named);
        named.tensors
    }

    /// The same tree with each tensor replaced.
    #[must_use]
    fn map(&self, mut change: impl FnMut(&Tensor) -> Tensor) -> Self {
        let mut tree = self.clone();
        tree.for_each_mut(&mut |tensor| *tensor = change(tensor));
        tree
    }

    /// Like [`map`](Self::map), with each tensor's path.
    #[must_use]
    fn map_named(&self, mut change: impl FnMut(&str, &Tensor) -> Tensor) -> Self {
        self.with_tensors(
            self.named_tensors().into_iter().map(|(path, tensor)| change(&path, tensor)),
        )
    }

    /// The same tree with `tensors` in the places of its own, for as many as there are.
    #[must_use]
    fn with_tensors(&self, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        let mut tensors = tensors.into_iter();
        self.map(|own| tensors.next().unwrap_or_else(|| own.clone()))
    }

    /// The same tree with each tensor split over `mesh` as `layout` says.
    #[track_caller]
    fn shard(&self, mesh: &Mesh, layout: &Layout) -> Result<Self> {
        Ok(self.with_tensors(layout.apply(mesh, &self.named_tensors())?))
    }

    /// Starts to compute all the lazy tensors, in one program. In a compiled function, whose
    /// tensors are computed together anyway, it only reports errors.
    #[track_caller]
    fn eval(&self) -> Result<()> {
        let tensors: Vec<_> = self.tensors().into_iter().cloned().collect();
        if trace::is_tracing() {
            tensors.iter().try_for_each(Tensor::check)
        } else {
            evaluate::all(&tensors)
        }
    }

    /// Computes the tensors, and waits until this process's devices hold them.
    #[track_caller]
    fn wait(&self) -> Result<()> {
        self.eval()?;
        for tensor in self.tensors() {
            tensor.array()?.wait()?;
        }
        Ok(())
    }
}

/// Sees the parts of a [`Tree`].
pub trait Visitor<'a> {
    /// A tensor.
    fn tensor(&mut self, tensor: &'a Tensor);

    /// Anything else that tells two trees of one type apart: a number, a length, a variant.
    fn plain<T: Any + Clone + Debug + PartialEq + Send + Sync>(&mut self, _value: &T) {}

    /// What follows, until [`leave`](Self::leave), lies under this step of a path.
    fn enter(&mut self, _step: &dyn Display) {}

    /// Ends the latest step.
    fn leave(&mut self) {}
}

/// The path that a [`Visitor`] is at.
#[derive(Default)]
pub struct Path {
    text: String,
    starts: Vec<usize>,
}

impl Path {
    /// Adds a step.
    pub fn enter(&mut self, step: &dyn Display) {
        self.starts.push(self.text.len());
        let dot = if self.text.is_empty() { "" } else { "." };
        write!(self.text, "{dot}{step}").expect("a step can be printed");
    }

    /// Takes the last step off.
    pub fn leave(&mut self) {
        self.text.truncate(self.starts.pop().unwrap_or(0));
    }
}

impl Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl<'a> Visitor<'a> for Vec<&'a Tensor> {
    fn tensor(&mut self, tensor: &'a Tensor) {
        self.push(tensor);
    }
}

#[derive(Default)]
struct Named<'a> {
    path: Path,
    tensors: Vec<(String, &'a Tensor)>,
}

impl<'a> Visitor<'a> for Named<'a> {
    fn tensor(&mut self, tensor: &'a Tensor) {
        self.tensors.push((self.path.to_string(), tensor));
    }

    fn enter(&mut self, step: &dyn Display) {
        self.path.enter(step);
    }

    fn leave(&mut self) {
        self.path.leave();
    }
}

impl Tree for Tensor {
    fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
        visitor.tensor(self);
    }

    fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
        change(self);
    }
}

/// Implements `Tree` for containers from what tells them apart, and their items with their steps.
macro_rules! containers {
    ($(impl[$($generics:tt)*] $ty:ty: |$this:ident| $guard:expr, $items:expr, $items_mut:expr;)*) => {$(
        impl<T: Tree, $($generics)*> Tree for $ty {
            fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
                let $this = self;
                visitor.plain(&$guard);
                for (step, item) in $items {
                    let step: Option<_> = step;
                    step.iter().for_each(|step| visitor.enter(step));
                    item.visit(visitor);
                    step.iter().for_each(|_| visitor.leave());
                }
            }

            fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
                let $this = self;
                $items_mut.for_each(|item| item.for_each_mut(change));
            }
        }
    )*};
}

containers! {
    impl[] Vec<T>: |list| Length(list.len()), (0..).map(Some).zip(list), list.iter_mut();
    impl[const N: usize] [T; N]: |list| (), (0..).map(Some).zip(list), list.iter_mut();
    impl[] Option<T>: |it| it.as_ref().map(drop), it.iter().map(|x| (None::<u8>, x)), it.iter_mut();
    impl[E: Clone] Result<T, E>: |it| it.is_ok(), it.iter().map(|x| (None::<u8>, x)), it.iter_mut();
    impl[] Box<T>: |it| (), [(None::<u8>, &**it)], [&mut **it].into_iter();
    impl[] BTreeMap<String, T>: |map| Vec::from_iter(map.keys().cloned()),
        map.iter().map(|(key, item)| (Some(key), item)), map.values_mut();
}

#[derive(Clone, Debug, PartialEq)]
struct Length(usize);

macro_rules! tuples {
    ($(($($name:ident $index:tt),+))*) => {$(
        impl<$($name: Tree),+> Tree for ($($name,)+) {
            fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
                $(visitor.enter(&$index); self.$index.visit(visitor); visitor.leave();)+
            }

            fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
                $(self.$index.for_each_mut(change);)+
            }
        }
    )*};
}

tuples!((A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4));

macro_rules! plain {
    (|$value:ident| $guard:expr => $($ty:ty),*) => {$(
        impl Tree for $ty {
            fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
                let $value = self;
                visitor.plain($guard);
            }

            fn for_each_mut(&mut self, _change: &mut impl FnMut(&mut Tensor)) {}
        }
    )*};
}

plain!(|value| value => (), bool, u8, u16, u32, u64, usize, i8, i16, i32, i64, isize, String, DType, Mesh);
// Bit for bit, so that NaN equals itself and the two zeros differ.
plain!(|value| &Real(*value) => f64);
plain!(|value| &Real(f64::from(*value)) => f32);
