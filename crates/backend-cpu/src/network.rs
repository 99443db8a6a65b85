//! The groups of a program whose devices are in several processes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use hashbrown::HashMap;
use meshloom_backend::{Communicator, Group, Program, Result, agree};
use meshloom_ir::{Graph, Op};
use meshloom_mesh::{Axes, Device};

/// For the axes of a collective and the position of a group's first device, how to reach the rest.
/// Groups that lie within this process have no entry.
pub(crate) type Network = HashMap<(Axes, usize), RemoteGroup>;

/// A group of devices that spans processes.
#[derive(Debug)]
pub(crate) struct RemoteGroup {
    pub processes: Arc<dyn Group>,
    /// For each of its processes, the indices in the group of that process's devices.
    pub members: Vec<Vec<usize>>,
    /// This process's place in `members`.
    here: usize,
}

impl RemoteGroup {
    pub(crate) fn local_members(&self) -> &[usize] {
        &self.members[self.here]
    }

    /// In the order of their processes.
    pub(crate) fn all_members(&self) -> impl Iterator<Item = usize> {
        self.members.iter().flatten().copied()
    }

    /// For each process, the size of `bytes` for each of its members.
    pub(crate) fn sizes(&self, bytes: usize) -> Vec<usize> {
        self.members.iter().map(|members| members.len() * bytes).collect()
    }
}

/// Checks that the program's processes all have the same one, and forms the groups that it needs.
pub(crate) fn connect(communicator: &dyn Communicator, program: &Program) -> Result<Network> {
    let this_process = communicator.process();
    let mut network = Network::new();
    let everyone = processes(&program.devices);
    if everyone.len() == 1 || !everyone.contains(&this_process) {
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
            let Ok(here) = processes.binary_search(&this_process) else { continue };
            if processes.len() == 1 {
                continue;
            }
            let members_in = |&process: &usize| {
                (0..devices.len()).filter(|&index| devices[index].process() == process).collect()
            };
            let group = RemoteGroup {
                // Groups of other devices may be at work at the same time, so each has a channel.
                processes: communicator.group(&processes, fingerprint(&devices))?,
                members: processes.iter().map(members_in).collect(),
                here,
            };
            network.insert((axes.clone(), positions[0]), group);
        }
    }
    Ok(network)
}

/// The axes of the collectives of which some group spans processes. Every process finds the same.
pub(crate) fn remote_axes(program: &Program) -> Vec<Axes> {
    let mut all_axes = Vec::new();
    if processes(&program.devices).len() > 1 {
        collect_axes(&program.graph, &mut all_axes);
    }
    let process = |position: usize| program.devices[position].process();
    all_axes.retain(|axes| {
        (0..program.devices.len()).any(|at| process(at) != process(axes.member(at, 0)))
    });
    all_axes
}

fn collect_axes(graph: &Graph, all: &mut Vec<Axes>) {
    for node in graph.nodes() {
        if let Op::Collective { axes, .. } = &node.op
            && !all.contains(axes)
        {
            all.push(axes.clone());
        }
        for region in &node.regions {
            collect_axes(region, all);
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
