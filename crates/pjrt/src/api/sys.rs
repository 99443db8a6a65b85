//! The calls of version 0.81 of the C API that this crate uses.
//!
//! Each function takes one struct, which starts with its own size and a null extension. Later
//! versions only append fields and functions, so these declarations serve them too.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

/// An object that belongs to the plugin.
pub(super) type Handle = *mut c_void;
pub(super) type Function = unsafe extern "C" fn(*mut c_void) -> Handle;

/// The start of the table of functions.
#[repr(C)]
pub(super) struct Table {
    pub size: usize,
    extension: Handle,
    version_header: [usize; 2],
    pub version: [c_int; 2],
    pub functions: [Option<Function>; 0],
}

/// The arguments of the function at `INDEX` in the table.
pub(super) trait Call {
    const INDEX: usize;
    const NAME: &'static str;
}

macro_rules! structs {
    ($($name:ident $(= $index:literal)? { $($field:ident: $type:ty),* $(,)? })+) => {$(
        #[repr(C)]
        #[derive(Clone, Copy)]
        pub(super) struct $name {
            pub header: [usize; 2],
            $(pub $field: $type,)*
        }

        impl Default for $name {
            fn default() -> Self {
                // The size ends with the last field, and leaves out padding after it.
                let ends = [size_of::<[usize; 2]>(), $(offset_of!(Self, $field) + size_of::<$type>()),*];
                // SAFETY: every field is a number, a raw pointer or an optional function.
                let mut zeroed: Self = unsafe { std::mem::zeroed() };
                zeroed.header[0] = ends[ends.len() - 1];
                zeroed
            }
        }

        $(impl Call for $name {
            const INDEX: usize = $index;
            const NAME: &'static str = stringify!($name);
        })?
    )+};
}

/// A pointer and a length, which the API keeps in adjacent fields.
#[repr(C)]
pub(super) struct Span<T> {
    pub start: *const T,
    pub len: usize,
}

impl<T> Clone for Span<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Span<T> {}

impl<T> From<&[T]> for Span<T> {
    fn from(slice: &[T]) -> Self {
        Self { start: slice.as_ptr(), len: slice.len() }
    }
}

impl<T> Span<T> {
    /// # Safety
    /// The elements must be alive for `'a`.
    pub(super) unsafe fn get<'a>(self) -> &'a [T] {
        if self.len == 0 {
            return &[];
        }
        // SAFETY: the caller's promise. Only an empty span may be null.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}

impl Span<u8> {
    /// # Safety
    /// The bytes must be alive.
    pub(super) unsafe fn text(self) -> String {
        // SAFETY: the caller's promise.
        String::from_utf8_lossy(unsafe { self.get() }).into()
    }
}

/// A figure that a plugin may leave out.
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Statistic {
    pub value: i64,
    pub is_set: bool,
}

pub(super) type MakeError = unsafe extern "C" fn(c_int, *const u8, usize) -> Handle;
pub(super) type Callback<Arguments> = Option<unsafe extern "C" fn(*mut Arguments) -> Handle>;
pub(super) type Deleter<T> = Option<unsafe extern "C" fn(*mut T)>;

structs! {
    NamedValue { name: Span<u8>, kind: c_int, value: u64, value_len: usize }
    Program { code: Span<u8>, format: Span<u8> }
    TiledLayout { minor_to_major: Span<i64>, tile_dims: Handle, tile_sizes: Span<usize> }
    MemoryLayout { tiled: TiledLayout, kind: c_int }
    ExecuteOptions {
        callbacks: [usize; 4], launch_id: c_int, undonated: Span<i64>, context: Handle,
        call_location: Handle, tasks: usize, task_ids: Handle, incarnation_ids: Handle,
    }
    KeyValueGet {
        key: Span<u8>, timeout_ms: c_int, make_error: *const MakeError, store: Handle,
        value: Span<u8>, deleter: Deleter<u8>,
    }
    KeyValueTryGet {
        key: Span<u8>, make_error: *const MakeError, store: Handle, value: Span<u8>, deleter: Deleter<u8>,
    }
    KeyValuePut { key: Span<u8>, value: Span<u8>, make_error: *const MakeError, store: Handle }

    ErrorDestroy = 0 { error: Handle }
    ErrorMessage = 1 { error: Handle, message: Span<u8> }
    ErrorGetCode = 2 { error: Handle, code: c_int }
    PluginInitialize = 3 {}
    EventDestroy = 5 { event: Handle }
    EventAwait = 8 { event: Handle }
    ClientCreate = 10 {
        options: Span<NamedValue>, get: Callback<KeyValueGet>, get_store: Handle,
        put: Callback<KeyValuePut>, put_store: Handle, client: Handle,
        try_get: Callback<KeyValueTryGet>, try_get_store: Handle,
    }
    ClientDestroy = 11 { client: Handle }
    ClientPlatformName = 12 { client: Handle, name: Span<u8> }
    ClientProcessIndex = 13 { client: Handle, process: c_int }
    ClientPlatformVersion = 14 { client: Handle, version: Span<u8> }
    ClientDevices = 15 { client: Handle, devices: Span<Handle> }
    ClientCompile = 20 { client: Handle, program: *const Program, options: Span<u8>, executable: Handle }
    ClientBufferFromHostBuffer = 22 {
        client: Handle, data: *const u8, element: c_int, dims: Span<i64>, byte_strides: Span<i64>,
        semantics: c_int, device: Handle, memory: Handle, layout: Handle, done: Handle, buffer: Handle,
    }
    DeviceDescriptionId = 23 { description: Handle, id: c_int }
    DeviceDescriptionProcessIndex = 24 { description: Handle, process: c_int }
    DeviceDescriptionAttributes = 25 { description: Handle, count: usize, attributes: *const NamedValue }
    DeviceDescriptionKind = 26 { description: Handle, kind: Span<u8> }
    DeviceGetDescription = 29 { device: Handle, description: Handle }
    DeviceMemoryStats = 34 {
        device: Handle, in_use: i64, peak: Statistic, allocations: [Statistic; 2], limit: Statistic,
        reservations: [Statistic; 5], peak_pool: i64, peak_pool_is_set: bool,
    }
    ExecutableDestroy = 40 { executable: Handle }
    ExecutableSerialize = 49 { executable: Handle, bytes: Span<u8>, owner: Handle, deleter: Deleter<c_void> }
    LoadedExecutableDestroy = 50 { loaded: Handle }
    LoadedExecutableGetExecutable = 51 { loaded: Handle, executable: Handle }
    LoadedExecutableAddressableDevices = 52 { loaded: Handle, devices: Span<Handle> }
    LoadedExecutableExecute = 55 {
        loaded: Handle, options: *const ExecuteOptions, arguments: Span<*const Handle>, argument_count: usize,
        outputs: *const *mut Handle, events: *mut Handle, only_device: Handle,
    }
    ExecutableNumOutputs = 44 { executable: Handle, count: usize }
    ExecutableDeserializeAndLoad = 56 { client: Handle, bytes: Span<u8>, loaded: Handle, options: Span<u8> }
    BufferDestroy = 58 { buffer: Handle }
    BufferCopyToDevice = 69 { buffer: Handle, device: Handle, copy: Handle }
    BufferToHostBuffer = 70 { buffer: Handle, layout: *const MemoryLayout, to: *mut u8, len: usize, done: Handle }
    BufferReadyEvent = 72 { buffer: Handle, event: Handle }
    TopologyDescriptionCreate = 82 { name: Span<u8>, options: Span<NamedValue>, topology: Handle }
    TopologyDescriptionDestroy = 83 { topology: Handle }
    TopologyDescriptionGetDeviceDescriptions = 86 { topology: Handle, descriptions: Span<Handle> }
    Compile = 89 { topology: Handle, program: *const Program, options: Span<u8>, client: Handle, executable: Handle }
    ExecutableGetCompiledMemoryStats = 96 {
        executable: Handle, code: i64, arguments: i64, outputs: i64, aliased: i64, temporaries: i64,
        host: [i64; 5], peak: i64,
    }
}

impl Program {
    pub(super) fn mlir(text: &str) -> Self {
        Self { code: text.as_bytes().into(), format: b"mlir"[..].into(), ..Self::default() }
    }
}
