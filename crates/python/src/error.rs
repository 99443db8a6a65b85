//! What can go wrong. Python gets every error as one exception with a message.

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// The message. This type does not implement `Display`, so that anything which does converts to it.
#[derive(Debug)]
pub(crate) struct Error(pub(crate) String);

impl<E: std::fmt::Display> From<E> for Error {
    fn from(error: E) -> Self {
        Self(error.to_string())
    }
}
