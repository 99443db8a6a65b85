//! A whole backend in a crate of its own. It runs programs on the interpreter.

use std::sync::Arc;

use meshloom_backend::{
    Backend, Buffer, Client, DeviceBuffer, Error, Executable, Fill, Program, Result, inventory,
};
use meshloom_ir::{Literal, Type};
use meshloom_mesh::Device;

inventory::submit!(Backend::new("outside", |_| Ok(()), |_| Ok(Box::new(Outside))));

#[derive(Clone, Debug)]
struct Outside;

#[derive(Debug)]
struct Held(Literal, Device);

#[derive(Debug)]
struct Interpreted(Program);

impl Client for Outside {
    fn name(&self) -> &'static str {
        "outside"
    }

    fn devices(&self, count: usize) -> Result<Vec<Device>> {
        Ok((0..count).map(|id| Device::new(self.name(), id)).collect())
    }

    fn upload(&self, device: Device, ty: &Type, fill: Fill<'_>) -> Result<Buffer> {
        let mut data = Literal::zeros(ty.clone());
        fill(data.bytes_mut())?;
        Ok(Arc::new(Held(data, device)))
    }

    fn get(&self, buffer: &Buffer) -> Result<Literal> {
        Ok(buffer.downcast::<Held>()?.0.clone())
    }

    fn compile(&self, program: &Program) -> Result<Arc<dyn Executable>> {
        program.check(self.name())?;
        Ok(Arc::new(Interpreted(program.clone())))
    }
}

impl DeviceBuffer for Held {
    fn ty(&self) -> &Type {
        self.0.ty()
    }

    fn device(&self) -> Device {
        self.1
    }
}

impl Executable for Interpreted {
    fn run(&self, arguments: Vec<Vec<Buffer>>) -> Result<Vec<Vec<Buffer>>> {
        self.0.check_arguments(0, &arguments)?;
        let read = |own: &Vec<Buffer>| own.iter().map(|buffer| Outside.get(buffer)).collect();
        let inputs = arguments.iter().map(read).collect::<Result<_>>()?;
        let outputs = meshloom_eval::run_on_devices(&self.0.graph, inputs)
            .map_err(|e| Error::Run(e.to_string()))?;
        let hold = |(own, &device): (Vec<_>, _)| {
            own.into_iter().map(|data| Arc::new(Held(data, device)) as Buffer).collect()
        };
        Ok(outputs.into_iter().zip(&self.0.devices).map(hold).collect())
    }
}
