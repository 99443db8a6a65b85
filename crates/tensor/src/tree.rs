//! Structures of tensors: models, optimizer state, batches.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::{self, Debug, Display, Write};

use meshloom_ir::{DType, Real};
use meshloom_mesh::Mesh;

pub use crate::Tensor;
pub use crate::pattern::path_matches;
use crate::{Error, Layout, Result, Role, evaluate, pattern, trace};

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

    /// For each tensor, whether it is trained: a float that is neither frozen nor in a buffer.
    fn trainable(&self) -> Vec<bool> {
        let mut trainable = Trainable::default();
        self.visit(&mut trainable);
        trainable.flags
    }

    /// For each tensor, whether its path matches `pattern`, which is written as for a [`Layout`].
    /// A pattern that matches nothing is an error.
    #[track_caller]
    fn matching(&self, pattern: &str) -> Result<Vec<bool>> {
        match pattern::select(pattern, &self.named_tensors()) {
            Ok(selected) => Ok(selected),
            Err(problem) => Err(Error::invalid(format!("the pattern {problem}"))),
        }
    }

    /// The same tree with the [`matching`](Self::matching) tensors frozen. They get no gradient,
    /// and an optimizer that is made afterwards holds nothing for them and never changes them.
    #[track_caller]
    fn freeze(&self, pattern: &str) -> Result<Self> {
        Ok(with_role_where(self, self.matching(pattern)?, Role::Frozen))
    }

    /// Undoes [`freeze`](Self::freeze) for the [`matching`](Self::matching) tensors. Buffers stay
    /// buffers.
    #[track_caller]
    fn unfreeze(&self, pattern: &str) -> Result<Self> {
        Ok(with_role_where(self, self.matching(pattern)?, Role::Ordinary))
    }

    /// The same tree with each tensor replaced. What replaces a frozen tensor is frozen.
    #[must_use]
    fn map(&self, mut change: impl FnMut(&Tensor) -> Tensor) -> Self {
        let mut tree = self.clone();
        tree.for_each_mut(&mut |tensor| {
            let changed = change(tensor);
            let is_frozen = tensor.role() == Role::Frozen;
            *tensor = if is_frozen { changed.with_role(Role::Frozen) } else { changed };
        });
        tree
    }

    /// Like [`map`](Self::map), with each tensor's path.
    #[must_use]
    fn map_named(&self, mut change: impl FnMut(&str, &Tensor) -> Tensor) -> Self {
        self.with_tensors(
            self.named_tensors().into_iter().map(|(path, tensor)| change(&path, tensor)),
        )
    }

    /// The same tree with `tensors` in the places of its own. It takes as many as it has
    /// places. Too few are an error, which every tensor of the result carries.
    #[must_use]
    #[track_caller]
    fn with_tensors(&self, tensors: impl IntoIterator<Item = Tensor>) -> Self {
        let places = self.tensors().len();
        let given: Vec<_> = tensors.into_iter().take(places).collect();
        if given.len() < places {
            let problem = format!("the tree has {places} tensors, but was given {}", given.len());
            let failed = Tensor::invalid(problem);
            return self.map(|_| failed.clone());
        }
        let mut given = given.into_iter();
        self.map(|_| given.next().expect("`visit` and `for_each_mut` see the same tensors"))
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
        trace::report_stray_error()?;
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

fn with_role_where<T: Tree>(tree: &T, selected: Vec<bool>, role: Role) -> T {
    let mut selected = selected.into_iter();
    let mut changed = tree.clone();
    changed.for_each_mut(&mut |tensor| {
        if selected.next() == Some(true) {
            *tensor = tensor.with_role(role);
        }
    });
    changed
}

/// What `#[tree(..)]` says of all the tensors in a field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Attribute {
    /// `#[tree(buffer)]`: state of a model that is saved and sharded with it, and never trained.
    Buffer,
    /// `#[tree(optional)]`: state that a program can do without. A checkpoint loads even if it
    /// lacks some of these tensors, or has more of them.
    Optional,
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

    /// What follows, until [`end`](Self::end), has this attribute.
    fn begin(&mut self, _attribute: Attribute) {}

    /// Ends the field that has this attribute.
    fn end(&mut self, _attribute: Attribute) {}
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

#[derive(Default)]
struct Trainable {
    /// How many buffers lie around the current place.
    buffers: usize,
    flags: Vec<bool>,
}

impl Visitor<'_> for Trainable {
    fn tensor(&mut self, tensor: &Tensor) {
        let is_parameter = self.buffers == 0 && tensor.dtype().is_float();
        self.flags.push(is_parameter && tensor.role() != Role::Frozen);
    }

    fn begin(&mut self, attribute: Attribute) {
        self.buffers += usize::from(attribute == Attribute::Buffer);
    }

    fn end(&mut self, attribute: Attribute) {
        self.buffers -= usize::from(attribute == Attribute::Buffer);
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

/// Visits `item` under one more step of the path.
fn visit_under<'a>(step: &dyn Display, item: &'a impl Tree, visitor: &mut impl Visitor<'a>) {
    visitor.enter(step);
    item.visit(visitor);
    visitor.leave();
}

impl<T: Tree> Tree for Vec<T> {
    fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
        visitor.plain(&Length(self.len()));
        for (index, item) in self.iter().enumerate() {
            visit_under(&index, item, visitor);
        }
    }

    fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
        for item in self {
            item.for_each_mut(change);
        }
    }
}

impl<T: Tree, const N: usize> Tree for [T; N] {
    fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
        visitor.plain(&());
        for (index, item) in self.iter().enumerate() {
            visit_under(&index, item, visitor);
        }
    }

    fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
        for item in self {
            item.for_each_mut(change);
        }
    }
}

impl<T: Tree> Tree for BTreeMap<String, T> {
    fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
        visitor.plain(&Vec::from_iter(self.keys().cloned()));
        for (key, item) in self {
            visit_under(key, item, visitor);
        }
    }

    fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
        for item in self.values_mut() {
            item.for_each_mut(change);
        }
    }
}

impl<T: Tree> Tree for Option<T> {
    fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
        visitor.plain(&self.is_some().then_some(()));
        if let Some(item) = self {
            item.visit(visitor);
        }
    }

    fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
        if let Some(item) = self {
            item.for_each_mut(change);
        }
    }
}

impl<T: Tree, E: Clone> Tree for Result<T, E> {
    fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
        visitor.plain(&self.is_ok());
        if let Ok(item) = self {
            item.visit(visitor);
        }
    }

    fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
        if let Ok(item) = self {
            item.for_each_mut(change);
        }
    }
}

impl<T: Tree> Tree for Box<T> {
    fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
        visitor.plain(&());
        T::visit(self, visitor);
    }

    fn for_each_mut(&mut self, change: &mut impl FnMut(&mut Tensor)) {
        T::for_each_mut(self, change);
    }
}

/// A list's length, under a name that says what it is when a message prints it.
#[derive(Clone, Debug, PartialEq)]
struct Length(usize);

macro_rules! tuples {
    ($(($($name:ident $index:tt),+))*) => {$(
        impl<$($name: Tree),+> Tree for ($($name,)+) {
            fn visit<'a>(&'a self, visitor: &mut impl Visitor<'a>) {
                $(visit_under(&$index, &self.$index, visitor);)+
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
