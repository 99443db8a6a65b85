//! Collectives whose group spans processes.
//!
//! The group's first device in each process acts for the others there: it reduces or packs their
//! operands, makes one call to the communicator, and hands out the results.

use meshloom_backend::Result;
use meshloom_ir::{Collective, Reducer};

use super::collective::{part, reduce};
use super::exchange::Notice;
use super::strided::Walk;
use super::{Address, Team};
use crate::network::Span;
use crate::plan::Task;
use crate::view::View;

/// `locals` are the notices of this process's members of `span`, in order.
pub(super) fn transfer(
    team: &mut Team<'_>,
    task: &Task,
    kind: &Collective,
    span: &Span,
    locals: &[Notice],
) -> Result<()> {
    let (x, out) = (&task.reads[0], &task.writes[0]);
    let size = span.members.iter().map(Vec::len).sum();
    let sizes = |bytes: usize| span.members.iter().map(|own| own.len() * bytes).collect::<Vec<_>>();
    let everyone = || span.members.iter().flatten().copied();
    match kind {
        Collective::AllReduce(reducer) => {
            let mut data = vec![0; task.reads.iter().map(View::bytes).sum()];
            let mut at = Address(data.as_mut_ptr());
            for (operand, view) in task.reads.iter().enumerate() {
                let sources: Vec<_> = locals.iter().map(|local| local.reads[operand]).collect();
                reduce(team, x.dtype, *reducer, &sources, &[at], [1, view.elements(), 0])?;
                at = at.step(1, view.bytes());
            }
            let totals = span.group.all_reduce(data, x.dtype, *reducer)?;
            for local in locals {
                let mut rest = &totals[..];
                task.writes
                    .iter()
                    .zip(&*local.writes)
                    .for_each(|(view, &to)| unpack(&mut rest, &part(view, None), to));
            }
        }
        Collective::ReduceScatter(dim) => {
            let (mut data, len) = (vec![0; x.bytes()], out.shape[*dim..].iter().product::<usize>());
            for (member, to) in everyone().zip(data.chunks_mut(out.bytes())) {
                let start =
                    |local: &Notice| local.reads[0].step((member * len) as isize, x.dtype.bytes());
                let sources: Vec<_> = locals.iter().map(start).collect();
                reduce(
                    team,
                    x.dtype,
                    Reducer::Sum,
                    &sources,
                    &[Address(to.as_mut_ptr())],
                    [out.elements() / len, len, len * size],
                )?;
            }
            let mut rest = &span.group.reduce_scatter(data, x.dtype, &sizes(out.bytes()))?[..];
            locals.iter().for_each(|local| unpack(&mut rest, &part(out, None), local.writes[0]));
        }
        Collective::AllGather(dim) => {
            let mut data = Vec::new();
            locals.iter().for_each(|local| pack(&mut data, &part(x, None), local.reads[0]));
            let all = span.group.all_gather(data, &sizes(x.bytes()))?;
            for local in locals {
                let mut rest = &all[..];
                everyone().for_each(|member| {
                    unpack(&mut rest, &part(out, Some([*dim, member, size])), local.writes[0])
                });
            }
        }
        Collective::AllToAll { split, concat } => {
            let route = |from, to| {
                Some([part(x, Some([*split, to, size])), part(out, Some([*concat, from, size]))])
            };
            route_all(span, locals, route)?;
        }
        Collective::Permute(pairs) => {
            for local in locals {
                // SAFETY: the result is dense, and its device waits for this one.
                unsafe { local.writes[0].cast::<u8>().write_bytes(0, out.bytes()) };
            }
            route_all(span, locals, |from, to| {
                pairs.contains(&(from, to)).then(|| [x, out].map(|view| part(view, None)))
            })?;
        }
    }
    Ok(())
}

/// Moves, for each pair of members that `route` names, a part of the operand to a part of the result.
fn route_all(
    span: &Span,
    locals: &[Notice],
    route: impl Fn(usize, usize) -> Option<[View; 2]>,
) -> Result<()> {
    let own = &span.members[span.own];
    // The routes between two processes: the sender's and the receiver's place there, and the parts.
    let between = |senders: &[usize], receivers: &[usize]| {
        let pairs =
            (0..senders.len()).flat_map(|from| (0..receivers.len()).map(move |to| (from, to)));
        pairs
            .filter_map(|(from, to)| Some((from, to, route(senders[from], receivers[to])?)))
            .collect::<Vec<_>>()
    };
    let outgoing: Vec<_> = span.members.iter().map(|theirs| between(own, theirs)).collect();
    let incoming: Vec<_> = span.members.iter().map(|theirs| between(theirs, own)).collect();
    let [sent, received] = [&outgoing, &incoming].map(|lists| {
        lists
            .iter()
            .map(|routes| routes.iter().map(|(_, _, parts)| parts[0].bytes()).sum())
            .collect::<Vec<_>>()
    });
    let mut data = Vec::new();
    outgoing
        .iter()
        .flatten()
        .for_each(|(from, _, parts)| pack(&mut data, &parts[0], locals[*from].reads[0]));
    let mut rest = &span.group.all_to_all(data, &sent, &received)?[..];
    incoming
        .iter()
        .flatten()
        .for_each(|(_, to, parts)| unpack(&mut rest, &parts[1], locals[*to].writes[0]));
    Ok(())
}

/// Appends a part of the tensor at `tensor` to `data`.
fn pack(data: &mut Vec<u8>, part: &View, tensor: Address) {
    let start = data.len();
    data.resize(start + part.bytes(), 0);
    let (from, to) =
        (tensor.step(part.offset, part.dtype.bytes()), Address(data[start..].as_mut_ptr()));
    Walk::new(part, &View::dense(part.slot, part.dtype, &part.shape)).copy(from, to);
}

/// Fills a part of the tensor at `tensor` from the front of `data`.
fn unpack(data: &mut &[u8], part: &View, tensor: Address) {
    let from =
        data.split_off(..part.bytes()).expect("a collective returns the sizes that it was given");
    let to = tensor.step(part.offset, part.dtype.bytes());
    Walk::new(&View::dense(part.slot, part.dtype, &part.shape), part)
        .copy(Address(from.as_ptr().cast_mut()), to);
}
