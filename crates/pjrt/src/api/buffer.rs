//! Arrays in a device's memory.

use std::sync::Arc;

use meshloom_ir::{DType, Literal, Type};

use super::sys::{Handle, MemoryLayout, TiledLayout};
use super::{Object, Session, call};
use crate::Result;

/// An array on a device, which may still be being computed.
#[derive(Debug)]
pub(crate) struct DeviceArray {
    session: Arc<Session>,
    pub(super) buffer: Object,
}

impl DeviceArray {
    /// Copies `data` to the session's device at index `device`.
    pub(crate) fn upload(session: &Arc<Session>, device: usize, data: &Literal) -> Result<Self> {
        let dims: Vec<_> = data.ty().shape.iter().map(|&size| size as i64).collect();
        // SAFETY: the data has these dimensions. The default semantics let the plugin read it only
        // during the call, and the event and the buffer that come back are ours.
        unsafe {
            let made = call!(
                session.plugin,
                ClientBufferFromHostBuffer {
                    client: session.client.0,
                    data: data.bytes().as_ptr(),
                    element: element_code(data.ty().dtype),
                    dims: dims[..].into(),
                    device: session.handles[device].0,
                }
            )?;
            let array = Self::own(session, made.buffer);
            session.plugin.finish(made.done)?;
            Ok(array)
        }
    }

    /// Waits for the array, which has type `ty`, and copies it to the host.
    pub(crate) fn download(&self, ty: &Type) -> Result<Literal> {
        let mut data = Literal::try_zeros(ty.clone())
            .map_err(|error| crate::Error::Host(error.to_string()))?;
        // Without a layout the copy would keep the device's, which need not be row-major.
        let minor_to_major: Vec<_> = (0..ty.rank() as i64).rev().collect();
        let tiled = TiledLayout { minor_to_major: minor_to_major[..].into(), ..Default::default() };
        let layout = MemoryLayout { tiled, ..Default::default() };
        let plugin = self.session.plugin;
        let to = data.bytes_mut().as_mut_ptr();
        // SAFETY: the plugin checks the length, and the destination outlives the event.
        unsafe {
            let copy = call!(
                plugin,
                BufferToHostBuffer { buffer: self.buffer.0, layout: &layout, to, len: ty.bytes() }
            )?;
            plugin.finish(copy.done)?;
        }
        Ok(data)
    }

    /// Starts a copy to another device of this process.
    pub(crate) fn copy_to(&self, device: usize) -> Result<Self> {
        let session = &self.session;
        let device = self.session.handles[device].0;
        // SAFETY: both handles are alive, and the copy is ours.
        unsafe {
            Ok(Self::own(
                session,
                call!(session.plugin, BufferCopyToDevice { buffer: self.buffer.0, device })?.copy,
            ))
        }
    }

    /// Waits until the array has been computed.
    pub(crate) fn wait(&self) -> Result<()> {
        let plugin = self.session.plugin;
        // SAFETY: the buffer is alive, and the event is ours.
        unsafe { plugin.finish(call!(plugin, BufferReadyEvent { buffer: self.buffer.0 })?.event) }
    }

    pub(crate) fn belongs_to(&self, session: &Arc<Session>) -> bool {
        Arc::ptr_eq(&self.session, session)
    }

    /// # Safety
    /// `buffer` must be a buffer of `session` that nothing else destroys.
    pub(super) unsafe fn own(session: &Arc<Session>, buffer: Handle) -> Self {
        Self { session: session.clone(), buffer: Object(buffer) }
    }
}

impl Drop for DeviceArray {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, donated or not. Work in flight keeps the memory itself.
        let _ = unsafe { call!(self.session.plugin, BufferDestroy { buffer: self.buffer.0 }) };
    }
}

fn element_code(dtype: DType) -> i32 {
    match dtype {
        DType::Bool => 1,
        DType::I8 => 2,
        DType::I16 => 3,
        DType::I32 => 4,
        DType::I64 => 5,
        DType::U8 => 6,
        DType::U16 => 7,
        DType::U32 => 8,
        DType::U64 => 9,
        DType::F16 => 10,
        DType::F32 => 11,
        DType::F64 => 12,
        DType::BF16 => 13,
    }
}
