//! The client, its devices and its buffers.

use std::sync::{Arc, Mutex};

use hashbrown::HashMap;
use meshloom_backend::{
    Buffer, Client, Communicator, DeviceBuffer, Error, Executable, Fill, Program, Result,
};
use meshloom_ir::{Literal, Type};
use meshloom_mesh::{Device, MAX_DEVICES};

use crate::executable::Compiled;
use crate::pool::{Block, Pool};
use crate::threads::ThreadPool;
use crate::{NAME, lock};

/// The CPU backend. It makes as many devices as are asked for, and shares its cores among them.
#[derive(Clone, Debug)]
pub struct Cpu {
    pub(crate) cores: usize,
    pub(crate) pool: Arc<Pool>,
    communicator: Option<Arc<dyn Communicator>>,
    states: Arc<Mutex<HashMap<Device, Arc<DeviceState>>>>,
}

/// What a device keeps between runs, for whichever program it runs next.
#[derive(Debug, Default)]
pub(crate) struct DeviceState {
    /// Held by the run that has the device. The first device's thread pool drives the run's others.
    pub driver: Mutex<ThreadPool>,
    pub resources: Mutex<Resources>,
}

/// A device's working memory and threads.
#[derive(Debug, Default)]
pub(crate) struct Resources {
    pub arena: Option<Block>,
    pub helpers: ThreadPool,
}

impl Cpu {
    /// A client that uses every core that the process may run on.
    pub fn new() -> Self {
        Self::with_cores(std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// A client that keeps this many threads busy, or one for each device if those are more.
    pub fn with_cores(cores: usize) -> Self {
        Self {
            cores: cores.max(1),
            pool: Arc::default(),
            communicator: None,
            states: Arc::default(),
        }
    }

    /// The same client as one of several processes, which share out the devices in blocks.
    #[must_use]
    pub fn joined(self, communicator: Arc<dyn Communicator>) -> Self {
        Self { communicator: Some(communicator), ..self }
    }

    pub(crate) fn processes(&self) -> usize {
        self.communicator.as_ref().map_or(1, |communicator| communicator.processes())
    }

    pub(crate) fn state(&self, device: Device) -> Arc<DeviceState> {
        lock(&self.states).entry(device).or_default().clone()
    }

    pub(crate) fn check_local(&self, device: Device) -> Result<()> {
        if device.backend() != NAME || device.process() != self.process() {
            return Err(Error::Argument(format!(
                "{device} is not a `{NAME}` device of this process"
            )));
        }
        Ok(())
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

impl Client for Cpu {
    fn name(&self) -> &'static str {
        NAME
    }

    fn communicator(&self) -> Option<&Arc<dyn Communicator>> {
        self.communicator.as_ref()
    }

    fn devices(&self, count: usize) -> Result<Vec<Device>> {
        if count > MAX_DEVICES {
            return Err(Error::Argument(format!(
                "{count} devices are past the limit of {MAX_DEVICES}"
            )));
        }
        Ok((0..count)
            .map(|id| Device::new(NAME, id).in_process(id * self.processes() / count))
            .collect())
    }

    fn upload(&self, device: Device, ty: &Type, fill: Fill<'_>) -> Result<Buffer> {
        self.check_local(device)?;
        ty.check().map_err(|error| Error::Argument(error.to_string()))?;
        let mut block = self.pool.take(ty.bytes())?;
        fill(block.bytes_mut())?;
        Ok(Arc::new(CpuBuffer { ty: Arc::new(ty.clone()), device, block: Arc::new(block) }))
    }

    fn get(&self, buffer: &Buffer) -> Result<Literal> {
        let held = buffer.downcast::<CpuBuffer>()?;
        Ok(Literal::from_bytes(held.ty().clone(), held.block.bytes())?)
    }

    fn transfer(&self, buffer: Buffer, to: Device) -> Result<Buffer> {
        self.check_local(to)?;
        Ok(Arc::new(CpuBuffer { device: to, ..buffer.downcast::<CpuBuffer>()?.clone() }))
    }

    fn compile(&self, program: &Program) -> Result<Arc<dyn Executable>> {
        Ok(Arc::new(Compiled::new(self, program)?))
    }
}

/// A buffer. Devices share an address space, so several may hold one block.
#[derive(Clone, Debug)]
pub(crate) struct CpuBuffer {
    pub ty: Arc<Type>,
    pub device: Device,
    pub block: Arc<Block>,
}

impl DeviceBuffer for CpuBuffer {
    fn ty(&self) -> &Type {
        &self.ty
    }

    fn device(&self) -> Device {
        self.device
    }
}
