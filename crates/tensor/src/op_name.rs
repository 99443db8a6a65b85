//! Which op an error names, when the op that the user wrote is made of others.

use std::cell::RefCell;
use std::marker::PhantomData;

use smallvec::SmallVec;

use crate::Tensor;

/// The most operands whose types an error lists.
const LISTED_OPERANDS: usize = 8;

/// While this lives, an op that fails on this thread is reported under this name and with these
/// operands. Of several, the outermost counts, since that is the call which the user wrote.
///
/// ```
/// use meshloom_tensor::{OpName, Tensor};
///
/// #[track_caller]
/// fn softplus(x: &Tensor) -> Tensor {
///     let _name = OpName::enter("softplus", &[x]);
///     x.exp().log1p()
/// }
///
/// let error = softplus(&Tensor::arange(3)).check().unwrap_err();
/// assert!(error.to_string().ends_with("softplus of (i32[3]): it is not defined on i32"));
/// ```
#[must_use = "the name holds only until this is dropped"]
pub struct OpName {
    is_outermost: bool,
    not_send: PhantomData<*const ()>,
}

struct Call {
    name: &'static str,
    operands: SmallVec<[Tensor; 2]>,
}

thread_local! {
    static OUTERMOST: RefCell<Option<Call>> = const { RefCell::new(None) };
}

impl OpName {
    /// Starts the op `name` on `operands`.
    pub fn enter(name: &'static str, operands: &[&Tensor]) -> Self {
        let is_outermost = OUTERMOST.with_borrow(Option::is_none);
        if is_outermost {
            let operands = operands.iter().copied().cloned().collect();
            OUTERMOST.set(Some(Call { name, operands }));
        }
        Self { is_outermost, not_send: PhantomData }
    }
}

impl Drop for OpName {
    fn drop(&mut self) {
        if self.is_outermost {
            OUTERMOST.set(None);
        }
    }
}

/// How an error introduces the op `name`, or the op that it is a part of: `add of (f32[2], f32[3])`.
pub(crate) fn describe(name: &str, operands: &[&Tensor]) -> String {
    OUTERMOST.with_borrow(|outermost| match outermost {
        Some(call) => with_types(call.name, call.operands.iter()),
        None => with_types(name, operands.iter().copied()),
    })
}

fn with_types<'a>(name: &str, operands: impl Iterator<Item = &'a Tensor>) -> String {
    let types: Vec<_> = operands.take(LISTED_OPERANDS).map(|x| x.ty().to_string()).collect();
    if types.is_empty() { name.into() } else { format!("{name} of ({})", types.join(", ")) }
}
