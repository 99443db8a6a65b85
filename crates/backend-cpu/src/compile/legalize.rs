//! Rewrites a graph into the forms that have fast kernels.

use meshloom_ir::{
    BinaryOp, Builder, Collective, DType, Graph, Node, Op, Reducer, Result, Value, Values,
    add_into_scatter, expand, prune,
};

pub(super) fn legalize(graph: &Graph) -> Result<Graph> {
    let graph = expand(graph, &super::lower::claims)?;
    let graph = super::windows::gather_sparse_windows(&graph)?;
    let mut b = Builder::new();
    let inputs = b.inputs(graph.types(graph.inputs()));
    let outputs = inline(&mut b, &graph, &inputs)?;
    prune(&super::int64::split_into_words(&b.finish(outputs)?)?)
}

fn inline(b: &mut Builder, graph: &Graph, inputs: &[Value]) -> Result<Vec<Value>> {
    let uses = graph.use_counts();
    b.inline_with(graph, inputs, |b, node, x| {
        if node.op == Op::Remat {
            return inline(b, &node.regions[0], x).map(Values::from);
        }
        let single_use = |index: usize| uses[node.operands[index].index()] == 1;
        if node.op == Op::Binary(BinaryOp::Add)
            && let Some((scatter, operands)) = add_into_scatter(b, [x[0], x[1]], single_use)
        {
            return b.try_node(scatter, &operands, Vec::new());
        }
        Ok(match in_f32(b, node, x) {
            Some(op) => {
                let wide: Values =
                    x.iter().map(|&x| b.convert(x, b.ty(x).dtype.accumulator())).collect();
                let results = b.try_node(op, &wide, Vec::new())?;
                let narrow = |(new, &old)| b.convert(new, graph.ty(old).dtype);
                results.into_iter().zip(&node.results).map(narrow).collect()
            }
            None => b.copy(node, x),
        })
    })
}

/// The `f32` form of an op that sums 16-bit floats.
fn in_f32(b: &Builder, node: &Node, x: &[Value]) -> Option<Op> {
    let widens = |dtype: DType| dtype.accumulator() == DType::F32;
    if !widens(b.ty(*x.first()?).dtype) {
        return None;
    }
    let mut op = node.op.clone();
    match &mut op {
        Op::Dot { dtype, .. } | Op::Conv { dtype, .. } if widens(*dtype) => *dtype = DType::F32,
        Op::Composite(composite) if !composite.is_elementwise() => {}
        Op::Scatter { combine: Some(Reducer::Sum), .. } => {}
        Op::Collective {
            kind: Collective::AllReduce(_) | Collective::ReduceScatter(_), ..
        } => {}
        _ => return None,
    }
    Some(op)
}
