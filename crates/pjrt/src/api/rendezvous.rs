//! The key-value store through which the plugins of several processes find each other.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use meshloom_backend::Communicator;

use super::sys::{ClientCreate, Handle, KeyValueGet, KeyValuePut, KeyValueTryGet, MakeError, Span};

const DEADLINE_EXCEEDED: c_int = 4;
const NOT_FOUND: c_int = 5;
const INTERNAL: c_int = 13;

/// A communicator at a fixed address, for the plugin's callbacks.
#[derive(Debug)]
pub(super) struct Rendezvous(pub Arc<dyn Communicator>);

impl Rendezvous {
    /// Adds the callbacks to `arguments`. The client that they make must not outlive `self`.
    pub(super) fn attach(&self, arguments: &mut ClientCreate) {
        let store = std::ptr::from_ref(self).cast_mut().cast();
        arguments.get = Some(get);
        arguments.put = Some(put);
        arguments.try_get = Some(try_get);
        (arguments.get_store, arguments.put_store, arguments.try_get_store) = (store, store, store);
    }
}

unsafe extern "C" fn put(arguments: *mut KeyValuePut) -> Handle {
    // SAFETY: the plugin passes live arguments, with the store that `attach` gave it.
    unsafe {
        let KeyValuePut { key, value, make_error, store, .. } = *arguments;
        match (*store.cast::<Rendezvous>()).0.publish(key.get(), value.get()) {
            Ok(()) => null_mut(),
            Err(error) => fail(make_error, INTERNAL, &error.to_string()),
        }
    }
}

unsafe extern "C" fn get(arguments: *mut KeyValueGet) -> Handle {
    // SAFETY: as for `put`.
    unsafe {
        let KeyValueGet { key, timeout_ms, make_error, store, value, deleter, .. } =
            &mut *arguments;
        *deleter = Some(release);
        let patience = Duration::from_millis(u64::try_from(*timeout_ms).unwrap_or(0));
        fetch(*store, *key, patience, value)
            .map_or_else(|why| fail(*make_error, DEADLINE_EXCEEDED, &why), |()| null_mut())
    }
}

unsafe extern "C" fn try_get(arguments: *mut KeyValueTryGet) -> Handle {
    // SAFETY: as for `put`.
    unsafe {
        let KeyValueTryGet { key, make_error, store, value, deleter, .. } = &mut *arguments;
        *deleter = Some(release);
        fetch(*store, *key, Duration::ZERO, value)
            .map_or_else(|why| fail(*make_error, NOT_FOUND, &why), |()| null_mut())
    }
}

/// The deleter gets no length, so each value is stored after its own.
const PREFIX: usize = size_of::<usize>();

/// # Safety
/// `store` must be a live [`Rendezvous`], and `key` alive.
unsafe fn fetch(
    store: Handle,
    key: Span<u8>,
    patience: Duration,
    value: &mut Span<u8>,
) -> Result<(), String> {
    // SAFETY: the caller's promise.
    let (store, key) = unsafe { (&*store.cast::<Rendezvous>(), key.get()) };
    let missing = || format!("no process has published `{}`", key.escape_ascii());
    let found = store.0.lookup(key, patience).ok_or_else(missing)?;
    let block = Box::into_raw([&found.len().to_ne_bytes()[..], &found].concat().into_boxed_slice());
    *value = Span { start: block.cast::<u8>().wrapping_add(PREFIX), len: found.len() };
    Ok(())
}

unsafe extern "C" fn release(value: *mut u8) {
    // SAFETY: the plugin calls this once, with a value from `fetch`.
    unsafe {
        let start = value.sub(PREFIX);
        let len = PREFIX + start.cast::<usize>().read_unaligned();
        drop(Box::from_raw(std::ptr::slice_from_raw_parts_mut(start, len)));
    }
}

/// # Safety
/// `make_error` must be the pointer that the plugin passed.
unsafe fn fail(make_error: *const MakeError, code: c_int, message: &str) -> Handle {
    // SAFETY: the caller's promise. The plugin copies the message.
    unsafe { (*make_error)(code, message.as_ptr(), message.len()) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Mutex;

    use meshloom_backend::{Error, Group, Result};

    use super::*;

    #[derive(Debug, Default)]
    struct Store(Mutex<BTreeMap<Vec<u8>, Vec<u8>>>);

    impl Communicator for Store {
        fn process(&self) -> usize {
            0
        }
        fn processes(&self) -> usize {
            1
        }
        fn world(&self) -> Arc<dyn Group> {
            unreachable!("a rendezvous uses no groups")
        }
        fn group(&self, _: &[usize], _: u64) -> Result<Arc<dyn Group>> {
            Ok(self.world())
        }
        fn send(&self, _: usize, _: u64, _: Vec<u8>) -> Result<()> {
            Err(Error::Run("a rendezvous sends no messages".into()))
        }
        fn receive(&self, _: usize, _: u64) -> Result<Vec<u8>> {
            Err(Error::Run("a rendezvous receives no messages".into()))
        }
        fn publish(&self, key: &[u8], value: &[u8]) -> Result<()> {
            self.0.lock().unwrap().insert(key.into(), value.into());
            Ok(())
        }
        fn lookup(&self, key: &[u8], _: Duration) -> Option<Vec<u8>> {
            self.0.lock().unwrap().get(key).cloned()
        }
    }

    #[test]
    fn callbacks_carry_binary_values_and_report_missing_keys() {
        unsafe extern "C" fn code_as_error(code: c_int, _: *const u8, _: usize) -> Handle {
            std::ptr::without_provenance_mut(code as usize)
        }
        let make_error: &MakeError = &(code_as_error as MakeError);
        let rendezvous = Rendezvous(Arc::new(Store::default()));
        let mut client = ClientCreate::default();
        rendezvous.attach(&mut client);
        let key = b"nccl"[..].into();
        let store = client.get_store;
        let mut waiting = KeyValueGet { key, make_error, store, ..Default::default() };
        let mut trying = KeyValueTryGet { key, make_error, store, ..Default::default() };
        let mut putting =
            KeyValuePut { key, value: b"a\0b"[..].into(), make_error, store, ..Default::default() };
        // SAFETY: the arguments are what a plugin would pass.
        unsafe {
            assert_eq!(client.get.unwrap()(&mut waiting).addr(), DEADLINE_EXCEEDED as usize);
            assert_eq!(client.try_get.unwrap()(&mut trying).addr(), NOT_FOUND as usize);
            assert!(client.put.unwrap()(&mut putting).is_null());
            assert!(client.get.unwrap()(&mut waiting).is_null());
            assert_eq!(waiting.value.get(), b"a\0b");
            waiting.deleter.unwrap()(waiting.value.start.cast_mut());
        }
    }
}
