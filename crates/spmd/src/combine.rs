//! Joins small all-reduces, so that they pay their latency once.

use std::sync::Arc;

use meshloom_ir::{Builder, Collective, Graph, Node, Op, ValueMap};

use crate::Result;

/// Beyond this many bytes latency no longer matters, and waiting would hold memory.
const SMALL: usize = 64 << 10;
/// The most tensors in one all-reduce.
const MOST: usize = 256;

/// Delays each small all-reduce until a result is needed, and runs it together with those of its
/// kind that wait then.
pub fn combine_collectives(program: &Graph) -> Result<Graph> {
    if !program.any(&|node| is_all_reduce(node)) {
        return Ok(program.clone());
    }
    let mut b = Builder::new();
    let mut map = ValueMap::new(program);
    map.bind(program.inputs(), &b.inputs(program.types(program.inputs())));
    let mut waiting: Vec<Vec<&Node>> = Vec::new();
    for node in program.nodes() {
        if node.operands.iter().any(|&value| map.get(value).is_none()) {
            let feeds =
                |member: &&Node| member.results.iter().any(|value| node.operands.contains(value));
            for batch in waiting.extract_if(.., |batch| batch.iter().any(feeds)) {
                flush(&mut b, &mut map, &batch);
            }
        }
        if is_all_reduce(node)
            && node.operands.iter().all(|&value| program.ty(value).bytes() <= SMALL)
        {
            let kind = |node: &Node| (node.op.clone(), program.ty(node.operands[0]).dtype);
            match waiting
                .iter_mut()
                .find(|batch| batch.len() < MOST && kind(batch[0]) == kind(node))
            {
                Some(batch) => batch.push(node),
                None => waiting.push(vec![node]),
            }
            continue;
        }
        let regions = node.regions.iter().map(|region| combine_collectives(region).map(Arc::new));
        b.origin = node.origin.clone();
        let results =
            b.node(node.op.clone(), &map.all(&node.operands), regions.collect::<Result<_>>()?);
        map.bind(&node.results, &results);
    }
    for batch in &waiting {
        flush(&mut b, &mut map, batch);
    }
    Ok(b.finish(map.all(program.outputs()))?)
}

fn is_all_reduce(node: &Node) -> bool {
    matches!(node.op, Op::Collective { kind: Collective::AllReduce(_), .. })
}

fn flush(b: &mut Builder, map: &mut ValueMap, batch: &[&Node]) {
    let operands: Vec<_> = batch.iter().flat_map(|node| map.all(&node.operands)).collect();
    let results: Vec<_> = batch.iter().flat_map(|node| node.results.iter().copied()).collect();
    b.origin = batch[0].origin.clone();
    let others = batch.len() - 1;
    if others > 0
        && let Some(reason) = &b.origin.reason
    {
        b.origin.reason = Some(format!("{reason}, with {others} more").into());
    }
    map.bind(&results, &b.copy(batch[0], &operands));
}
