//! What must stay the same for a captured graph to be right: the types and roles of the tensors,
//! and everything else in the arguments.

use std::any::Any;
use std::fmt::{Debug, Display};

use meshloom_ir::Type;
use meshloom_tensor::tree::{Path, Visitor};
use meshloom_tensor::{Role, Tensor, Tree};

/// Each part of a call's arguments, with its path.
#[derive(Default)]
pub(crate) struct Guards(Vec<(String, Box<dyn Guard>)>);

/// The first way in which a call differs from an earlier one.
pub(crate) struct Change {
    pub(crate) field: String,
    pub(crate) how: String,
}

trait Guard: Any + Debug + Send + Sync {}

impl<T: Any + Debug + Send + Sync> Guard for T {}

/// A call's arguments, under the names that messages give them.
pub(crate) struct Arguments<'a, S, B> {
    pub(crate) state: &'a S,
    pub(crate) input: &'a B,
}

impl<'a, S: Tree, B: Tree> Arguments<'a, S, B> {
    pub(crate) fn visit(&self, visitor: &mut impl Visitor<'a>) {
        visitor.enter(&"state");
        self.state.visit(visitor);
        visitor.leave();
        visitor.enter(&"input");
        self.input.visit(visitor);
        visitor.leave();
    }

    pub(crate) fn tensors(&self) -> Vec<&'a Tensor> {
        let mut tensors = Vec::new();
        self.visit(&mut tensors);
        tensors
    }
}

impl Guards {
    pub(crate) fn of(arguments: &Arguments<impl Tree, impl Tree>) -> Self {
        let mut recorder = Recorder::default();
        arguments.visit(&mut recorder);
        recorder.guards
    }

    /// The paths of the tensors.
    pub(crate) fn names(&self) -> impl Iterator<Item = &String> {
        self.0
            .iter()
            .filter(|(_, guard)| (&**guard as &dyn Any).is::<TensorType>())
            .map(|(path, _)| path)
    }

    /// This runs on every call, so it allocates nothing.
    pub(crate) fn hold(&self, arguments: &Arguments<impl Tree, impl Tree>) -> bool {
        self.first_broken(arguments).is_none()
    }

    pub(crate) fn change(&self, arguments: &Arguments<impl Tree, impl Tree>) -> Option<Change> {
        let at = self.first_broken(arguments)?;
        let now = Self::of(arguments);
        let show = |guards: &Self| {
            guards.0.get(at).map_or("nothing".into(), |(_, guard)| format!("{guard:?}"))
        };
        let field = now.0.get(at).or(self.0.get(at))?.0.clone();
        Some(Change { field, how: format!("from {} to {}", show(self), show(&now)) })
    }

    fn first_broken(&self, arguments: &Arguments<impl Tree, impl Tree>) -> Option<usize> {
        let mut checker = Checker { guards: self, held: 0, broken: false };
        arguments.visit(&mut checker);
        (checker.broken || checker.held < self.0.len()).then_some(checker.held)
    }
}

struct TensorType {
    ty: Type,
    role: Role,
}

impl Debug for TensorType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.role {
            Role::Ordinary => write!(f, "{:?}", self.ty),
            role => write!(f, "{:?} ({role:?})", self.ty),
        }
    }
}

#[derive(Default)]
struct Recorder {
    path: Path,
    guards: Guards,
}

impl Visitor<'_> for Recorder {
    fn tensor(&mut self, tensor: &Tensor) {
        let guard = TensorType { ty: tensor.ty().clone(), role: tensor.role() };
        self.guards.0.push((self.path.to_string(), Box::new(guard)));
    }

    fn plain<T: Any + Clone + Debug + PartialEq + Send + Sync>(&mut self, value: &T) {
        self.guards.0.push((self.path.to_string(), Box::new(value.clone())));
    }

    fn enter(&mut self, step: &dyn Display) {
        self.path.enter(step);
    }

    fn leave(&mut self) {
        self.path.leave();
    }
}

struct Checker<'g> {
    guards: &'g Guards,
    held: usize,
    broken: bool,
}

impl Checker<'_> {
    fn expect<T: Any>(&mut self, holds: impl FnOnce(&T) -> bool) {
        let guard = self.guards.0.get(self.held).filter(|_| !self.broken);
        self.broken =
            !guard.and_then(|(_, guard)| (&**guard as &dyn Any).downcast_ref()).is_some_and(holds);
        self.held += usize::from(!self.broken);
    }
}

impl Visitor<'_> for Checker<'_> {
    fn tensor(&mut self, tensor: &Tensor) {
        self.expect(|TensorType { ty, role }| ty == tensor.ty() && *role == tensor.role());
    }

    fn plain<T: Any + Clone + Debug + PartialEq + Send + Sync>(&mut self, value: &T) {
        self.expect(|earlier: &T| earlier == value);
    }
}
