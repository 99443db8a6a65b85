//! Safe handles to a plugin's objects. Each frees its object, and keeps alive what that needs.

mod buffer;
mod device;
mod environment;
mod executable;
mod plugin;
mod rendezvous;
mod session;
mod sys;
mod topology;
mod value;

pub(crate) use self::buffer::DeviceArray;
pub use self::device::Description;
pub use self::environment::has_tpu;
pub(crate) use self::executable::Loaded;
pub use self::plugin::Plugin;
pub use self::session::Session;
pub use self::topology::Topology;
pub use self::value::Value;

/// Calls a function of the API with the named arguments, and gives back its struct.
macro_rules! call {
    ($plugin:expr, $name:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {
        $plugin.call($crate::api::sys::$name { $($field $(: $value)?,)* ..Default::default() })
    };
}
use call;

/// An object of a plugin. PJRT's objects may be used from any thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Object(sys::Handle);

// SAFETY: the API is thread-safe, and the pointer is never dereferenced here.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}
