//! Collectives. The devices of one process read each other's memory directly.

use std::ops::Range;

use meshloom_backend::{Error, Result};
use meshloom_ir::{Collective, DType, Literal, Op, Reducer, Type};
use meshloom_kernels::{Isa, Routine, Words};
use meshloom_mesh::Axes;

use super::exchange::Notice;
use super::strided::Walk;
use super::{Address, Frame, Machine, Team, nth_part, remote};
use crate::plan::Task;
use crate::view::View;

/// The elements that are reduced at a time.
const RUN: usize = 1024;

impl Machine<'_> {
    pub(super) fn collective(
        &mut self,
        frame: Frame<'_>,
        task: &Task,
        axes: &Axes,
        kind: &Collective,
    ) -> Result<()> {
        let span = self.network.get(&(axes.clone(), axes.member(self.position, 0)));
        let indices =
            span.map_or_else(|| (0..axes.size()).collect(), |span| span.members[span.own].clone());
        let group: Vec<_> =
            indices.iter().map(|&index| axes.member(self.position, index)).collect();
        let addresses = |views: &[View]| views.iter().map(|view| frame.address(view)).collect();
        let id = std::ptr::from_ref(task).addr();
        let notice =
            Notice { task: id, reads: addresses(&task.reads), writes: addresses(&task.writes) };
        let members = self.exchange.open(self.position, notice, &group, self.team.patience)?;
        let moved = match span {
            None => transfer(&mut self.team, task, kind, &members, axes.index(self.position)),
            Some(span) if group[0] == self.position => {
                // No one else uses this device's memory, so it may leave at once, and wake them.
                return remote::transfer(&mut self.team, task, kind, span, &members)
                    .and_then(|()| self.exchange.meet(self.position, &group, self.team.patience));
            }
            Some(_) => Ok(()),
        };
        self.exchange.meet(self.position, &group, self.team.patience).and(moved)
    }
}

/// All of a view, or part `[dim, index, count]` of it, with the offset counted from its first element.
pub(super) fn part(view: &View, which: Option<[usize; 3]>) -> View {
    let whole = View { offset: 0, ..view.clone() };
    let Some([dim, index, count]) = which else { return whole };
    let len = view.shape[dim] / count;
    whole.sliced(dim, index * len, len, 1)
}

/// Does the share of member `own`.
fn transfer(
    team: &mut Team<'_>,
    task: &Task,
    kind: &Collective,
    members: &[Notice],
    own: usize,
) -> Result<()> {
    let (x, out, size) = (&task.reads[0], &task.writes[0], members.len());
    let (target, width) = (members[own].writes[0], x.dtype.bytes());
    let whole = part(x, None);
    let part = |view: &View, dim: usize, index: usize| part(view, Some([dim, index, size]));
    let copy = |from: &View, member: usize, to: &View| {
        Walk::new(from, to)
            .copy(members[member].reads[0].step(from.offset, width), target.step(to.offset, width));
    };
    match kind {
        // Each member reduces its own part of every operand, and writes it to all.
        Collective::AllReduce(reducer) => {
            for (operand, view) in task.reads.iter().enumerate() {
                let share = nth_part(view.elements(), own, size);
                if share.is_empty() {
                    continue;
                }
                let at = |start: Address| start.step(share.start as isize, width);
                let sources: Vec<_> =
                    members.iter().map(|member| at(member.reads[operand])).collect();
                let targets: Vec<_> =
                    members.iter().map(|member| at(member.writes[operand])).collect();
                reduce(team, view.dtype, *reducer, &sources, &targets, [1, share.len(), 0])?;
            }
        }
        Collective::ReduceScatter(dim) => {
            let len: usize = out.shape[*dim..].iter().product();
            let sources: Vec<_> = members
                .iter()
                .map(|member| member.reads[0].step((own * len) as isize, width))
                .collect();
            reduce(
                team,
                x.dtype,
                Reducer::Sum,
                &sources,
                &[target],
                [out.elements() / len, len, len * size],
            )?;
        }
        Collective::AllGather(dim) => team.share(size, x.elements(), |_, peers| {
            peers.for_each(|peer| copy(&whole, peer, &part(out, *dim, peer)));
        }),
        Collective::AllToAll { split, concat } => {
            team.share(size, x.elements() / size, |_, peers| {
                peers.for_each(|peer| copy(&part(x, *split, own), peer, &part(out, *concat, peer)));
            })
        }
        Collective::Permute(pairs) => match pairs.iter().find(|pair| pair.1 == own) {
            Some(&(from, _)) => copy(&whole, from, &whole),
            // SAFETY: the result is dense, and this device's own.
            None => unsafe { target.cast::<u8>().write_bytes(0, out.bytes()) },
        },
    }
    Ok(())
}

/// Combines `rows` rows of `len` elements, `stride` apart in the sources and dense in the targets.
/// Sources are combined in order, so the result does not depend on who computes it.
pub(super) fn reduce(
    team: &mut Team<'_>,
    dtype: DType,
    reducer: Reducer,
    sources: &[Address],
    targets: &[Address],
    [rows, len, stride]: [usize; 3],
) -> Result<()> {
    let (isa, width, runs) = (team.isa, dtype.bytes(), len.div_ceil(RUN));
    let failure = std::sync::OnceLock::new();
    team.share(rows * runs, RUN, |_, own: Range<usize>| {
        let mut buffers = [[0u64; RUN]; 2];
        for run in own {
            let (row, start) = (run / runs, run % runs * RUN);
            let bytes = RUN.min(len - start) * width;
            // SAFETY: the run is inside each operand, and no other member touches it.
            let read = |source: &Address| unsafe {
                std::slice::from_raw_parts(
                    source.step((row * stride + start) as isize, width).cast::<u8>(),
                    bytes,
                )
            };
            let [mut total, mut next] =
                buffers.each_mut().map(|buffer| &mut bytemuck::cast_slice_mut(buffer)[..bytes]);
            total.copy_from_slice(read(&sources[0]));
            for source in &sources[1..] {
                if let Err(error) = combine(isa, dtype, reducer, [total, read(source)], next) {
                    failure.get_or_init(|| error);
                }
                std::mem::swap(&mut total, &mut next);
            }
            for target in targets {
                let to = target.step((row * len + start) as isize, width);
                // SAFETY: likewise for each result.
                unsafe { to.cast::<u8>().copy_from_nonoverlapping(total.as_ptr(), bytes) };
            }
        }
    });
    failure.into_inner().map_or(Ok(()), |error| Err(Error::Run(error.to_string())))
}

fn combine(
    isa: Isa,
    dtype: DType,
    reducer: Reducer,
    operands: [&[u8]; 2],
    out: &mut [u8],
) -> meshloom_eval::Result<()> {
    let routine = match (dtype, reducer) {
        (DType::F32, Reducer::Sum) => Routine::Add,
        (DType::F32, Reducer::Max) => Routine::Maximum,
        _ => {
            let ty = Type::new(dtype, [out.len() / dtype.bytes()]);
            let [a, b] = operands.map(|bytes| Literal::from_bytes(ty.clone(), bytes));
            let op = Op::Binary(reducer.binary().unwrap_or(meshloom_ir::BinaryOp::Add));
            out.copy_from_slice(meshloom_eval::op(&op, &[], &[a?, b?])?[0].bytes());
            return Ok(());
        }
    };
    routine.apply(
        isa,
        &operands.map(|bytes| Words::Each(bytemuck::cast_slice(bytes))),
        bytemuck::cast_slice_mut(out),
    );
    Ok(())
}
