//! Launches a plan on every device.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use meshloom_backend::{Buffer, Client, Error, Executable, Program, Result};
use meshloom_ir::{Node, Op, Type};
use meshloom_kernels::Isa;
use meshloom_mesh::Device;

use crate::client::{Cpu, Held, Station, Workshop};
use crate::compile::compile;
use crate::crew::Patience;
use crate::lock;
use crate::network::{Network, connect};
use crate::plan::{Kernel, Plan, Task};
use crate::pool::Block;
use crate::run::{Exchange, Machine, Team};

/// A program that touches fewer elements than this is not worth waking threads for.
const SMALL_PROGRAM: usize = 1 << 14;

#[derive(Debug)]
pub(crate) struct Compiled {
    client: Cpu,
    program: Program,
    plan: Plan,
    network: Network,
    types: Vec<Arc<Type>>,
    seats: Vec<Seat>,
    /// The seats by device. Locking them in this order cannot deadlock.
    lock_order: Vec<usize>,
    isa: Isa,
    threads: usize,
    patience: Patience,
    communicates: bool,
    is_small: bool,
}

/// A device of this process, in a program.
#[derive(Debug)]
struct Seat {
    device: Device,
    position: usize,
    station: Arc<Station>,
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
        let plan = compile(graph, &program.aliases)?;
        let seat = |(position, &device)| Seat { device, position, station: client.station(device) };
        let seats: Vec<_> = program
            .devices
            .iter()
            .enumerate()
            .filter(|(_, device)| device.process() == client.process())
            .map(seat)
            .collect();
        let mut lock_order: Vec<_> = (0..seats.len()).collect();
        lock_order.sort_by_key(|&seat| seats[seat].device);
        let busy = program.busy_devices.div_ceil(client.processes()).max(seats.len()).max(1);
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
            seats,
            lock_order,
            isa: Isa::best(),
            threads: (client.cores / busy).max(1),
            patience: if busy <= client.cores && client.processes() == 1 {
                Patience::Spin
            } else {
                Patience::Block
            },
            communicates: graph
                .any(&|node: &Node| matches!(node.op, Op::Collective { .. } | Op::Custom(_))),
            is_small: !repeats && elements < SMALL_PROGRAM,
            plan,
        })
    }

    /// Replaces a device's arguments with its results. However that ends,
    /// its peers stop waiting for it.
    fn run_device(&self, seat: &Seat, exchange: &Exchange, blocks: &mut Blocks) {
        let run = || {
            let Workshop { arena, helpers } = &mut *lock(&seat.station.workshop);
            if arena.as_ref().is_none_or(|arena| arena.len() < self.plan.arena_bytes) {
                // The old arena's size will not be asked for again.
                arena.take().into_iter().for_each(Block::discard);
                *arena = Some(self.client.pool.take(self.plan.arena_bytes)?);
            }
            let threads = if self.is_small { 1 } else { self.threads };
            helpers.grow(threads)?;
            let team = Team { crew: helpers, threads, patience: self.patience, isa: self.isa };
            let (device, position, pool) = (seat.device, seat.position, &self.client.pool);
            let mut machine =
                Machine { team, device, position, pool, exchange, network: &self.network };
            let arena = arena.as_ref().map_or(std::ptr::null_mut(), Block::address);
            *blocks = machine.run(&self.plan, std::mem::take(blocks), arena)?;
            Ok(())
        };
        let crashed = |_| Err(Error::Run(format!("{} stopped on an internal error", seat.device)));
        let result = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(crashed);
        exchange.leave(seat.position, result.err());
    }
}

impl Executable for Compiled {
    fn run(&self, arguments: Vec<Vec<Buffer>>) -> Result<Vec<Vec<Buffer>>> {
        self.program.check_arguments(self.client.process(), &arguments)?;
        // Dropping each handle here leaves its block unshared, if it was the only one.
        let unwrap = |buffer: Buffer| Ok(buffer.downcast::<Held>()?.block.clone());
        let unwrap_all =
            |own: Vec<Buffer>| Ok(Mutex::new(own.into_iter().map(unwrap).collect::<Result<_>>()?));
        let blocks: Vec<Mutex<Blocks>> =
            arguments.into_iter().map(unwrap_all).collect::<Result<_>>()?;

        let mut drivers: Vec<_> =
            self.lock_order.iter().map(|&seat| lock(&self.seats[seat].station.driver)).collect();
        let exchange =
            Exchange::new(if self.communicates { self.program.devices.len() } else { 0 });
        let drive =
            |seat: usize| self.run_device(&self.seats[seat], &exchange, &mut lock(&blocks[seat]));
        if self.seats.len() <= 1 || (self.is_small && !self.communicates) {
            (0..self.seats.len()).for_each(drive);
        } else {
            drivers[0].grow(self.seats.len())?;
            drivers[0].run(self.seats.len(), self.patience, &drive);
        }
        drop(drivers);
        exchange.outcome()?;

        let wrap = |(seat, blocks): (&Seat, &Mutex<Blocks>)| {
            let hold = |(block, ty): (_, &Arc<Type>)| {
                Arc::new(Held { ty: ty.clone(), device: seat.device, block }) as Buffer
            };
            lock(blocks).drain(..).zip(&self.types).map(hold).collect()
        };
        Ok(self.seats.iter().zip(&blocks).map(wrap).collect())
    }
}
