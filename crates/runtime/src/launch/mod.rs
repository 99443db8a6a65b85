//! Runs lowered programs: each rank's steps on a thread of its own, through the backend's traits.

mod post;

use std::sync::Arc;

use meshloom_backend::{Buffer, Client, Executable, Program};
use meshloom_ir::{DType, Literal};
use meshloom_mesh::Device;
use meshloom_pipeline::{Argument, Lowered, Port, Rank, Step};
use smallvec::SmallVec;

use self::post::Post;
use crate::{CompileOptions, Error, Result, Runtime};

/// An array's local buffers, sorted by device.
pub(crate) type Buffers = SmallVec<[Buffer; 2]>;

pub(crate) struct Launcher {
    /// For each task, its executable, unless all of its devices are in other processes.
    programs: Vec<Option<Arc<dyn Executable>>>,
    lanes: Vec<Lane>,
    /// For each buffer of each input and output, where it goes or comes from.
    inputs: Vec<SmallVec<[Place; 2]>>,
    outputs: Vec<SmallVec<[Place; 2]>>,
}

/// A rank, as far as this process has it.
struct Lane {
    rank: Rank,
    /// The positions of its local devices.
    local: Vec<usize>,
    /// For each of those, the number of each microbatch as a buffer.
    numbers: Vec<Vec<Buffer>>,
}

#[derive(Clone, Copy)]
struct Place {
    lane: usize,
    /// The device's index among the lane's local ones.
    device: usize,
    slot: usize,
    /// Whether no later output is in the same slot.
    last: bool,
}

/// For each local device of a lane, its slots.
type Slots = Vec<Vec<Option<Buffer>>>;

impl Launcher {
    pub(crate) fn new(
        runtime: &Runtime,
        lowered: Lowered,
        options: &CompileOptions,
    ) -> Result<Self> {
        let client = runtime.client();
        let microbatches =
            lowered.timetable.as_ref().map_or(0, |timetable| timetable.microbatches());
        let lanes = lowered.ranks.into_iter().map(|rank| Lane::new(client, rank, microbatches));
        let lanes: Vec<_> = lanes.collect::<Result<_>>()?;
        let mut programs = Vec::new();
        for task in lowered.tasks {
            let lane = &lanes[task.rank];
            let mut program = Program::new(task.graph, lane.rank.mesh.devices().to_vec());
            (program.aliases, program.busy_devices) = (task.aliases, lowered.mesh.size());
            programs.push(
                (!lane.local.is_empty())
                    .then(|| runtime.compile_program(&program, options))
                    .transpose()?,
            );
        }
        let places = |port: &Port| -> SmallVec<[Place; 2]> {
            let on_lane = |&(lane, slot): &(usize, usize)| {
                lanes[lane]
                    .devices()
                    .enumerate()
                    .map(move |(device, id)| (id, Place { lane, device, slot, last: true }))
            };
            let mut places: Vec<(Device, Place)> = port.slots.iter().flat_map(on_lane).collect();
            places.sort_by_key(|place| place.0);
            places.into_iter().map(|place| place.1).collect()
        };
        let inputs = lowered.inputs.iter().map(places).collect();
        let mut outputs: Vec<_> = lowered.outputs.iter().map(places).collect();
        let mut later = hashbrown::HashSet::new();
        for place in outputs.iter_mut().rev().flatten() {
            place.last = later.insert((place.lane, place.device, place.slot));
        }
        Ok(Self { programs, lanes, inputs, outputs })
    }

    pub(crate) fn launch(
        &self,
        client: &dyn Client,
        inputs: impl Iterator<Item = Buffers>,
    ) -> Result<Vec<Buffers>> {
        let mut slots: Vec<Slots> = self
            .lanes
            .iter()
            .map(|lane| vec![vec![None; lane.rank.slots]; lane.local.len()])
            .collect();
        for (buffers, places) in inputs.zip(&self.inputs) {
            if buffers.len() != places.len() {
                let problem =
                    format!("an input has {} buffers, not {}", buffers.len(), places.len());
                return Err(failure(problem));
            }
            for (buffer, place) in buffers.into_iter().zip(places) {
                slots[place.lane][place.device][place.slot] = Some(buffer);
            }
        }
        let post = Post::new(client);
        let work = |(lane, slots): (&Lane, &mut Slots)| post.guard(|| self.run(lane, slots, &post));
        let mut busy =
            self.lanes.iter().zip(&mut slots).filter(|(lane, _)| !lane.local.is_empty()).peekable();
        match (busy.next(), busy.peek()) {
            (first, None) => first.into_iter().for_each(work),
            (first, Some(_)) => std::thread::scope(|scope| {
                let span = tracing::Span::current();
                busy.map(|lane| (lane, span.clone()))
                    .for_each(|(lane, span)| _ = scope.spawn(move || span.in_scope(|| work(lane))));
                first.into_iter().for_each(work);
            }),
        }
        post.outcome()?;
        let mut outputs = Vec::with_capacity(self.outputs.len());
        for places in &self.outputs {
            let mut buffers = Buffers::new();
            for place in places {
                buffers.push(read(&mut slots[place.lane][place.device], place.slot, place.last)?);
            }
            outputs.push(buffers);
        }
        Ok(outputs)
    }

    fn run(&self, lane: &Lane, slots: &mut Slots, post: &Post<'_>) -> Result<()> {
        let fetch = |slots: &mut [Option<Buffer>], device: usize, argument: Argument| match argument
        {
            Argument::Keep(slot) => read(slots, slot, false),
            Argument::Take(slot) => read(slots, slot, true),
            Argument::Microbatch(number) => Ok(lane.numbers[device][number].clone()),
        };
        let device_of =
            |rank: usize, position: usize| self.lanes[rank].rank.mesh.devices()[position];
        for step in &lane.rank.steps {
            match step {
                Step::Run { task, arguments, results } => {
                    post.outcome()?;
                    let Some(program) = &self.programs[*task] else { continue };
                    let mut lists = Vec::with_capacity(slots.len());
                    for (device, held) in slots.iter_mut().enumerate() {
                        let mut list = Vec::with_capacity(arguments.len());
                        for &argument in arguments {
                            list.push(fetch(held, device, argument)?);
                        }
                        lists.push(list);
                    }
                    store(slots, results, program.run(lists)?)?;
                }
                Step::Send { argument, to, message } => {
                    for (device, (own, &position)) in slots.iter_mut().zip(&lane.local).enumerate()
                    {
                        let buffer = fetch(own, device, *argument)?;
                        post.send(buffer, device_of(*to, position), (*message, position))?;
                    }
                }
                Step::Receive { slot, ty, from, message } => {
                    for ((own, &position), device) in
                        slots.iter_mut().zip(&lane.local).zip(lane.devices())
                    {
                        own[*slot] = Some(post.receive(
                            ty,
                            device_of(*from, position),
                            device,
                            (*message, position),
                        )?);
                    }
                }
            }
        }
        Ok(())
    }
}

impl Lane {
    fn new(client: &dyn Client, rank: Rank, microbatches: usize) -> Result<Self> {
        let is_local =
            |&position: &usize| rank.mesh.devices()[position].process() == client.process();
        let mut lane = Self {
            local: (0..rank.mesh.size()).filter(is_local).collect(),
            rank,
            numbers: Vec::new(),
        };
        let numbers = |device| {
            (0..microbatches)
                .map(|number| client.put(device, &Literal::scalar(DType::I32, number)))
                .collect()
        };
        lane.numbers = lane.devices().map(numbers).collect::<Result<_, _>>()?;
        Ok(lane)
    }

    fn devices(&self) -> impl Iterator<Item = Device> {
        self.local.iter().map(|&position| self.rank.mesh.devices()[position])
    }
}

/// The buffer in one of a device's slots. Its `last` reader takes it, so that it can be donated.
fn read(slots: &mut [Option<Buffer>], slot: usize, last: bool) -> Result<Buffer> {
    let buffer = if last { slots[slot].take() } else { slots[slot].clone() };
    buffer.ok_or_else(|| failure(format!("slot {slot} is read while it holds no buffer")))
}

/// Puts what a program `made` on each device into the slots `results`.
fn store(slots: &mut Slots, results: &[usize], made: Vec<Vec<Buffer>>) -> Result<()> {
    if made.len() != slots.len() || made.iter().any(|buffers| buffers.len() != results.len()) {
        let counts: Vec<_> = made.iter().map(Vec::len).collect();
        return Err(failure(format!(
            "the backend gave {counts:?} results, not {} on each of {} devices",
            results.len(),
            slots.len()
        )));
    }
    for (held, buffers) in slots.iter_mut().zip(made) {
        for (&slot, buffer) in results.iter().zip(buffers) {
            held[slot] = Some(buffer);
        }
    }
    Ok(())
}

fn failure(problem: String) -> Error {
    meshloom_backend::Error::Run(problem).into()
}
