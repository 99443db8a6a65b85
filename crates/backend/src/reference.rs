//! The `reference` backend: the interpreter, on as many devices as are asked for.

use std::sync::Arc;

use meshloom_ir::{Literal, Type};
use meshloom_mesh::{Device, MAX_DEVICES};

use crate::{Backend, Buffer, Client, DeviceBuffer, Error, Executable, Fill, Program, Result};

const NAME: &str = "reference";

inventory::submit!(Backend::new(NAME, |_| Ok(()), |_| Ok(Box::new(Reference))));

#[derive(Clone, Debug)]
struct Reference;

impl Client for Reference {
    fn name(&self) -> &'static str {
        NAME
    }

    fn devices(&self, count: usize) -> Result<Vec<Device>> {
        if count > MAX_DEVICES {
            return Err(Error::Argument(format!(
                "{count} devices are past the limit of {MAX_DEVICES}"
            )));
        }
        Ok((0..count).map(|id| Device::new(NAME, id)).collect())
    }

    fn upload(&self, device: Device, ty: &Type, fill: Fill<'_>) -> Result<Buffer> {
        let mut data = Literal::try_zeros(ty.clone())?;
        fill(data.bytes_mut())?;
        Ok(Arc::new(HostBuffer { data, device }))
    }

    fn get(&self, buffer: &Buffer) -> Result<Literal> {
        Ok(buffer.downcast::<HostBuffer>()?.data.clone())
    }

    fn compile(&self, program: &Program) -> Result<Arc<dyn Executable>> {
        program.check(NAME)?;
        Ok(Arc::new(Interpreted(program.clone())))
    }
}

#[derive(Debug)]
struct HostBuffer {
    data: Literal,
    device: Device,
}

impl DeviceBuffer for HostBuffer {
    fn ty(&self) -> &Type {
        self.data.ty()
    }

    fn device(&self) -> Device {
        self.device
    }
}

#[derive(Debug)]
struct Interpreted(Program);

impl Executable for Interpreted {
    fn run(&self, arguments: Vec<Vec<Buffer>>) -> Result<Vec<Vec<Buffer>>> {
        self.0.check_arguments(0, &arguments)?;
        let read = |list: &Vec<Buffer>| list.iter().map(|buffer| Reference.get(buffer)).collect();
        let inputs = arguments.iter().map(read).collect::<Result<_>>()?;
        let outputs = meshloom_eval::run_on_devices(&self.0.graph, inputs)?;
        let hold = |(list, &device): (Vec<_>, _)| {
            list.into_iter().map(|data| Arc::new(HostBuffer { data, device }) as Buffer).collect()
        };
        Ok(outputs.into_iter().zip(&self.0.devices).map(hold).collect())
    }
}
