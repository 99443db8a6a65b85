//! The groups of a program whose devices are in several processes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use hashbrown::HashMap;
use meshloom_backend::{Communicator, Group, Program, Result, agree};
use meshloom_ir::{Graph, Op};
use meshloom_mesh::{Axes, Device};

/// For the axes of a collective and the position of a group's first device, how to reach the rest.
/// Groups that lie within this process have no entry.
pub(crate) type Network = HashMap<(Axes, usize), Span>;

/// A group of devices that spans processes.
#[derive(Debug)]
pub(crate) struct Span {
    pub group: Arc<dyn Group>,
    /// For each of its processes, the indices in the group of that process's devices.
    pub members: Vec<Vec<usize>>,
    /// This process's place in `members`.
    pub own: usize,
}

/// Checks that the program's processes all have the same one, and forms the groups that it needs.
pub(crate) fn connect(communicator: &dyn Communicator, program: &Program) -> Result<Network> {
    let (process, mut network) = (communicator.process(), Network::new());
    let everyone = processes(&program.devices);
    if everyone.len() == 1 || !everyone.contains(&process) {
        return Ok(network);
    }
    agree(&*communicator.group(&everyone, 0)?, &everyone, "the program", fingerprint(program))?;
    let mut all_axes = Vec::new();
    collect_axes(&program.graph, &mut all_axes);
    for axes in all_axes {
        for positions in axes.groups(program.devices.len()) {
            let devices: Vec<_> =
                positions.iter().map(|&position| program.devices[position]).collect();
            let processes = processes(&devices);
            let Some(own) = processes
                .iter()
                .position(|&other| other == process)
                .filter(|_| processes.len() > 1)
            else {
                continue;
            };
            let indices_in = |&process: &usize| {
                (0..devices.len()).filter(|&index| devices[index].process() == process).collect()
            };
            // Groups of other devices may be at work at the same time, so each has its own channel.
            let group = communicator.group(&processes, fingerprint(&devices))?;
            network.insert(
                (axes.clone(), positions[0]),
                Span { group, members: processes.iter().map(indices_in).collect(), own },
            );
        }
    }
    Ok(network)
}

fn collect_axes(graph: &Graph, all: &mut Vec<Axes>) {
    for node in graph.nodes() {
        match &node.op {
            Op::Collective { axes, .. } if !all.contains(axes) => all.push(axes.clone()),
            _ => node.regions.iter().for_each(|region| collect_axes(region, all)),
        }
    }
}

fn processes(devices: &[Device]) -> Vec<usize> {
    let mut processes: Vec<_> = devices.iter().map(|device| device.process()).collect();
    processes.sort_unstable();
    processes.dedup();
    processes
}

/// A hash that every process of one build computes alike.
fn fingerprint(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
