//! Launches a plan on every device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use meshloom_backend::{Buffer, Client, Error, Executable, Program, Result};
use meshloom_ir::{Node, Op, Type};
use meshloom_kernels::Isa;
use meshloom_mesh::Device;

use crate::client::{Cpu, CpuBuffer, DeviceState, Resources};
use crate::compile::compile_across;
use crate::lock;
use crate::network::{Network, connect, remote_axes};
use crate::plan::{Kernel, Plan, Task};
use crate::pool::Block;
use crate::run::{Barrier, DeviceThreads, Machine};
use crate::threads::WaitPolicy;

/// A program that touches fewer elements than this is not worth waking threads for.
const SMALL_PROGRAM: usize = 1 << 14;

#[derive(Debug)]
pub(crate) struct Compiled {
    client: Cpu,
    program: Program,
    plan: Plan,
    network: Network,
    types: Vec<Arc<Type>>,
    locals: Vec<LocalDevice>,
    /// The local devices by id. Locking them in this order cannot deadlock.
    lock_order: Vec<usize>,
    isa: Isa,
    threads: usize,
    wait_policy: WaitPolicy,
    communicates: bool,
    is_small: bool,
}

/// A device of this process, in a program.
#[derive(Debug)]
struct LocalDevice {
    device: Device,
    position: usize,
    state: Arc<DeviceState>,
}

/// Where the devices of a run meet, and where their background threads do.
struct Barriers {
    barrier: Barrier,
    background_barrier: Barrier,
}

type Blocks = Vec<Arc<Block>>;

impl Compiled {
    pub(crate) fn new(client: &Cpu, program: &Program) -> Result<Self> {
        program.check(crate::NAME)?;
        if let Some(device) =
            program.devices.iter().find(|device| device.process() >= client.processes())
        {
            return Err(Error::Compile(format!(
                "{device} is in process {}, which is not in this job",
                device.process()
            )));
        }
        let graph = &program.graph;
        let plan = compile_across(graph, &program.aliases, &remote_axes(program))?;
        let local =
            |(position, &device)| LocalDevice { device, position, state: client.state(device) };
        let locals: Vec<_> = program
            .devices
            .iter()
            .enumerate()
            .filter(|(_, device)| device.process() == client.process())
            .map(local)
            .collect();
        let mut lock_order: Vec<_> = (0..locals.len()).collect();
        lock_order.sort_by_key(|&local| locals[local].device);
        let busy = program.busy_devices.div_ceil(client.processes()).max(locals.len()).max(1);
        let views = plan.tasks.iter().flat_map(Task::views);
        let elements = views.fold(0, |sum: usize, view| sum.saturating_add(view.elements()));
        let repeats =
            plan.tasks.iter().any(|task| matches!(task.kernel, Kernel::While(_) | Kernel::Case(_)));
        Ok(Self {
            client: client.clone(),
            program: program.clone(),
            network: client
                .communicator()
                .map_or(Ok(Network::new()), |all| connect(&**all, program))?,
            types: graph.types(graph.outputs()).into_iter().map(Arc::new).collect(),
            locals,
            lock_order,
            isa: Isa::best(),
            threads: (client.cores / busy).max(1),
            wait_policy: if busy <= client.cores && client.processes() == 1 {
                WaitPolicy::Spin
            } else {
                WaitPolicy::Block
            },
            communicates: graph
                .any(&|node: &Node| matches!(node.op, Op::Collective { .. } | Op::Custom(_))),
            is_small: !repeats && elements < SMALL_PROGRAM,
            plan,
        })
    }

    /// Replaces a device's arguments with its results. However that ends,
    /// its peers stop waiting for it.
    fn run_device(&self, local: &LocalDevice, barriers: &Barriers, blocks: &mut Blocks) {
        let Barriers { barrier, background_barrier } = barriers;
        let run = || {
            let Resources { arena, helpers } = &mut *lock(&local.state.resources);
            if arena.as_ref().is_none_or(|arena| arena.len() < self.plan.arena_bytes) {
                // The old arena's size will not be asked for again.
                if let Some(old) = arena.take() {
                    old.discard();
                }
                *arena = Some(self.client.pool.take(self.plan.arena_bytes)?);
            }
            let threads = if self.is_small { 1 } else { self.threads };
            helpers.grow(threads)?;
            let threads = DeviceThreads {
                pool: helpers,
                count: threads,
                wait_policy: self.wait_policy,
                isa: self.isa,
            };
            let LocalDevice { device, position, .. } = *local;
            let pool = &self.client.pool;
            let network = &self.network;
            let mut machine =
                Machine { threads, device, position, pool, barrier, background_barrier, network };
            let arena = arena.as_ref().map_or(std::ptr::null_mut(), Block::address);
            *blocks = machine.run(&self.plan, std::mem::take(blocks), arena)?;
            Ok(())
        };
        let crashed = |_| Err(Error::Run(format!("{} stopped on an internal error", local.device)));
        let result = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(crashed);
        // A device that fails early has no background thread to leave for it.
        let has_failed = result.is_err();
        barrier.leave(local.position, result.err());
        if has_failed {
            background_barrier.leave(local.position, None);
        }
    }
}

impl Executable for Compiled {
    fn run(&self, arguments: Vec<Vec<Buffer>>) -> Result<Vec<Vec<Buffer>>> {
        self.program.check_arguments(self.client.process(), &arguments)?;
        // Dropping each handle here leaves its block unshared, if it was the only one.
        let unwrap = |buffer: Buffer| Ok(buffer.downcast::<CpuBuffer>()?.block.clone());
        let unwrap_all = |list: Vec<Buffer>| {
            Ok(Mutex::new(list.into_iter().map(unwrap).collect::<Result<_>>()?))
        };
        let blocks: Vec<Mutex<Blocks>> =
            arguments.into_iter().map(unwrap_all).collect::<Result<_>>()?;

        let mut drivers: Vec<_> =
            self.lock_order.iter().map(|&local| lock(&self.locals[local].state.driver)).collect();
        let barrier_if =
            |is_used| Barrier::new(if is_used { self.program.devices.len() } else { 0 });
        let barriers = Barriers {
            barrier: barrier_if(self.communicates),
            background_barrier: barrier_if(self.plan.has_background()),
        };
        let drive = |local: usize| {
            self.run_device(&self.locals[local], &barriers, &mut lock(&blocks[local]))
        };
        if self.locals.len() <= 1 || (self.is_small && !self.communicates) {
            for index in 0..self.locals.len() {
                drive(index);
            }
        } else {
            drivers[0].grow(self.locals.len())?;
            drivers[0].run(self.locals.len(), self.wait_policy, &drive);
        }
        drop(drivers);
        barriers.barrier.outcome()?;

        let wrap = |(local, blocks): (&LocalDevice, &Mutex<Blocks>)| {
            let hold = |(block, ty): (_, &Arc<Type>)| {
                Arc::new(CpuBuffer { ty: ty.clone(), device: local.device, block }) as Buffer
            };
            lock(blocks).drain(..).zip(&self.types).map(hold).collect()
        };
        Ok(self.locals.iter().zip(&blocks).map(wrap).collect())
    }
}
