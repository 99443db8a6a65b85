//! Collectives. The devices of one process read each other's memory directly.

use meshloom_backend::Result;
use meshloom_ir::{Collective, Reducer};
use meshloom_mesh::Axes;

use super::barrier::Buffers;
use super::reduce::{Reduction, Rows};
use super::strided::Walk;
use super::{Address, DeviceThreads, Frame, Machine, nth_part, remote};
use crate::plan::Task;
use crate::view::View;

impl Machine<'_> {
    pub(super) fn collective(
        &mut self,
        frame: Frame<'_>,
        task: &Task,
        axes: &Axes,
        kind: &Collective,
    ) -> Result<()> {
        let Self { position, barrier, .. } = *self;
        let policy = self.threads.wait_policy;
        let remote = self.network.get(&(axes.clone(), axes.member(position, 0)));
        // The positions of the group's members in this process.
        let locals: Vec<_> = match remote {
            Some(group) => {
                group.local_members().iter().map(|&index| axes.member(position, index)).collect()
            }
            None => (0..axes.size()).map(|index| axes.member(position, index)).collect(),
        };
        let addresses = |views: &[View]| views.iter().map(|view| frame.address(view)).collect();
        let buffers = Buffers {
            task: std::ptr::from_ref(task).addr(),
            reads: addresses(&task.reads),
            writes: addresses(&task.writes),
        };
        let members = barrier.share(position, buffers, &locals, policy)?;
        let moved = match remote {
            None => transfer(&mut self.threads, task, kind, &members, axes.index(position)),
            Some(group) if locals[0] == position => {
                // No one else uses this device's memory, so on an error it may leave at once, and
                // wake them.
                remote::transfer(&mut self.threads, task, kind, group, &members)?;
                Ok(())
            }
            Some(_) => Ok(()),
        };
        barrier.wait(position, &locals, policy).and(moved)
    }
}

/// All of a view, with the offset counted from its first element.
pub(super) fn whole(view: &View) -> View {
    View { offset: 0, ..view.clone() }
}

/// Likewise part `index` of `count` equal ones along `dim`.
pub(super) fn part(view: &View, dim: usize, index: usize, count: usize) -> View {
    let len = view.shape[dim] / count;
    whole(view).sliced(dim, index * len, len, 1)
}

/// Does the share of the member at `index`.
fn transfer(
    threads: &mut DeviceThreads<'_>,
    task: &Task,
    kind: &Collective,
    members: &[Buffers],
    index: usize,
) -> Result<()> {
    let operand = &task.reads[0];
    let result = &task.writes[0];
    let count = members.len();
    let target = members[index].writes[0];
    let width = operand.dtype.bytes();
    // Copies from a peer's operand to this member's result.
    let copy = |peer: usize, from: &View, to: &View| {
        let source = members[peer].reads[0].step(from.offset, width);
        Walk::new(from, to).copy(source, target.step(to.offset, width));
    };
    match *kind {
        // Each member reduces its part of every operand, and writes it to all.
        Collective::AllReduce(reducer) => {
            for (tensor, view) in task.reads.iter().enumerate() {
                let share = nth_part(view.elements(), index, count);
                let at_share = |first: Address| first.step(share.start as isize, width);
                let sources: Vec<_> =
                    members.iter().map(|member| at_share(member.reads[tensor])).collect();
                let targets: Vec<_> =
                    members.iter().map(|member| at_share(member.writes[tensor])).collect();
                let rows = Rows::one(share.len());
                if !share.is_empty() {
                    Reduction {
                        dtype: view.dtype,
                        reducer,
                        sources: &sources,
                        targets: &targets,
                        rows,
                    }
                    .run(threads)?;
                }
            }
        }
        Collective::ReduceScatter(dim) => {
            scatter_sum(threads, task, dim, members, index, count, target)?
        }
        Collective::AllGather(dim) => threads.share(count, operand.elements(), |_, peers| {
            for peer in peers {
                copy(peer, &whole(operand), &part(result, dim, peer, count));
            }
        }),
        Collective::AllToAll { split, concat } => {
            threads.share(count, operand.elements() / count, |_, peers| {
                for peer in peers {
                    copy(
                        peer,
                        &part(operand, split, index, count),
                        &part(result, concat, peer, count),
                    );
                }
            });
        }
        Collective::Permute(ref pairs) => match pairs.iter().find(|&&(_, to)| to == index) {
            Some(&(from, _)) => copy(from, &whole(operand), &whole(result)),
            // SAFETY: the result is dense, and this device's alone.
            None => unsafe { target.cast::<u8>().write_bytes(0, result.bytes()) },
        },
    }
    Ok(())
}

/// Sums part `index` of `count`, along `dim`, of the operands of `members` into `target`.
pub(super) fn scatter_sum(
    threads: &mut DeviceThreads<'_>,
    task: &Task,
    dim: usize,
    members: &[Buffers],
    index: usize,
    count: usize,
    target: Address,
) -> Result<()> {
    let result = &task.writes[0];
    let rows = Rows::of_part(&result.shape, dim, count);
    let first =
        |member: &Buffers| member.reads[0].step((index * rows.len) as isize, result.dtype.bytes());
    let sources: Vec<_> = members.iter().map(first).collect();
    Reduction {
        dtype: result.dtype,
        reducer: Reducer::Sum,
        sources: &sources,
        targets: &[target],
        rows,
    }
    .run(threads)
}
