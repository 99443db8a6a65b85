//! The ops that see whole tensors, a family at a time.

use std::sync::Arc;

use meshloom_ir::{
    Attention, AttentionGradient, AttentionOperands, BinaryOp, Builder, Composite, DType,
    Direction, DropoutSeeds, Graph, IndexDims, Op, Padding, Real, Reducer, Type, Value, WindowDim,
};

use super::{Kit, floats, graph, indices};

pub(super) fn check(kit: &mut Kit<'_>) {
    for dtype in [DType::F32, DType::BF16, DType::F64, DType::I32, DType::U8] {
        kit.graph(&format!("movement of {dtype}"), |b| movement(b, dtype));
        kit.graph(&format!("indexing of {dtype}"), |b| indexing(b, dtype));
        kit.graph(&format!("reductions of {dtype}"), |b| reductions(b, dtype));
    }
    for dtype in [DType::F32, DType::BF16, DType::F64] {
        kit.graph(&format!("contractions of {dtype}"), |b| contractions(b, dtype));
        kit.graph(&format!("attention on {dtype}"), |b| attention(b, dtype));
        kit.graph(&format!("attention with every option on {dtype}"), |b| full_attention(b, dtype));
        kit.graph(&format!("norms and cross-entropy on {dtype}"), |b| rows(b, dtype));
    }
    kit.graph("sorting and selection", sorting);
    kit.graph("loops and branches", control);
    kit.graph("empty tensors", |b| {
        let empty = floats(b, &[3, 0]);
        let x = floats(b, &[3, 2]);
        vec![
            b.sum(empty, &[1]),
            b.dot(empty, empty, &[], &[(1, 1)]),
            b.concat(&[empty, x], 1),
            b.mul(empty, empty),
        ]
    });
    kit.graph("outputs that are inputs, constants or repeated", |b| {
        let x = floats(b, &[5]);
        let square = b.mul(x, x);
        vec![x, square, x, square, b.scalar(DType::F32, 3)]
    });
}

fn movement(b: &mut Builder, dtype: DType) -> Vec<Value> {
    let x = b.input(Type::new(dtype, [4, 35, 18]));
    let turned = b.transpose(x, &[2, 0, 1]);
    let strided = b.op(
        Op::Slice { start: vec![1, 2, 0], shape: vec![2, 11, 9], strides: vec![2, 3, 2] },
        &[x],
    );
    let holes =
        [Padding { low: -1, high: 2, interior: 1 }, Padding::edges(3, -4), Padding::edges(0, 1)];
    vec![
        b.reshape(turned, &[9, 8, 35]),
        b.broadcast(strided, &[2, 3, 11, 9], &[0, 2, 3]),
        b.op(Op::Reverse(vec![0, 2]), &[x]),
        b.pad(strided, &holes, 7),
        b.concat(&[x, x], 1),
    ]
}

fn indexing(b: &mut Builder, dtype: DType) -> Vec<Value> {
    let [table, update, entries, elements] = [&[7, 4, 5][..], &[2, 4, 3], &[4, 3, 4, 5], &[4, 3]]
        .map(|shape| b.input(Type::new(dtype, shape)));
    let start = [(); 3].map(|()| indices(b, &[]));
    let [rows, cols] = [(); 2].map(|()| indices(b, &[4, 3]));
    let by_row = IndexDims { indexed: vec![0], batch: vec![] };
    let batched = IndexDims { indexed: vec![0, 2], batch: vec![(1, 0)] };
    let scatter = |dims: &IndexDims, combine| Op::Scatter { dims: dims.clone(), combine };
    let distinct = b.iota(&[4, 3], 1);
    vec![
        b.dynamic_slice(table, &start, &[2, 2, 5]),
        b.dynamic_update(table, update, &start),
        b.op(Op::Gather(by_row.clone()), &[table, rows]),
        b.op(Op::Gather(batched.clone()), &[table, rows, cols]),
        b.op(scatter(&by_row, Some(Reducer::Sum)), &[table, entries, rows]),
        b.op(scatter(&batched, Some(Reducer::Max)), &[table, elements, rows, cols]),
        b.op(scatter(&batched, None), &[table, elements, rows, distinct]),
    ]
}

fn reductions(b: &mut Builder, dtype: DType) -> Vec<Value> {
    let x = b.input(Type::new(dtype, [3, 9, 70]));
    let sliding = WindowDim { size: 3, stride: 2, dilation: 2, padding: Padding::edges(1, 2) };
    let mut outputs = vec![b.reduce(Reducer::Product, x, &[0])];
    for reducer in [Reducer::Sum, Reducer::Max, Reducer::Min] {
        outputs
            .extend([&[0][..], &[2], &[0, 2], &[0, 1, 2]].map(|dims| b.reduce(reducer, x, dims)));
        outputs.push(b.op(
            Op::ReduceWindow {
                window: vec![WindowDim::new(1), sliding, WindowDim::new(2)],
                reducer,
            },
            &[x],
        ));
    }
    outputs
}

fn contractions(b: &mut Builder, dtype: DType) -> Vec<Value> {
    let [x, w, y, image, kernel] =
        [&[3, 10, 20][..], &[50, 20], &[10, 7, 3], &[2, 9, 8, 2, 3], &[3, 2, 2, 3, 5]]
            .map(|shape| b.input(Type::new(dtype, shape)));
    let linear = b.dot(x, w, &[], &[(2, 1)]);
    let window = vec![
        WindowDim { size: 3, stride: 2, dilation: 1, padding: Padding::edges(1, 1) },
        WindowDim {
            size: 2,
            stride: 1,
            dilation: 2,
            padding: Padding { low: -1, high: 2, interior: 1 },
        },
    ];
    vec![
        b.transpose(linear, &[2, 0, 1]),
        b.dot(x, y, &[(0, 2)], &[(1, 0)]),
        b.dot(x, y, &[], &[(1, 0), (0, 2)]),
        b.dot(x, x, &[(0, 0), (1, 1)], &[(2, 2)]),
        b.op(Op::Conv { window, dtype }, &[image, kernel]),
    ]
}

fn composite(b: &mut Builder, op: Composite, operands: &[Value]) -> Vec<Value> {
    b.node(Op::Composite(op), operands, Vec::new()).into_vec()
}

fn attention(b: &mut Builder, dtype: DType) -> Vec<Value> {
    let [q, d_out] = [(); 2].map(|()| b.input(Type::new(dtype, [2, 34, 2, 2, 4])));
    let [k, v] = [(); 2].map(|()| b.input(Type::new(dtype, [2, 7, 2, 4])));
    let limits = indices(b, &[34]);
    let scale = Real(0.5);
    let forward = composite(b, Composite::Attention { scale }, &[q, k, v, limits]);
    let backward = composite(
        b,
        Composite::AttentionBackward { scale },
        &[q, k, v, limits, forward[0], forward[1], d_out],
    );
    [forward, backward].concat()
}

fn full_attention(b: &mut Builder, dtype: DType) -> Vec<Value> {
    let mut op = Attention::new(0.5);
    op.soft_cap = Some(Real(2.0));
    op.has_bias = true;
    op.dropout = Some(Real(0.25));
    let mut input = |dtype, shape: &[usize]| b.input(Type::new(dtype, shape));
    let mut operands = AttentionOperands::new(
        input(dtype, &[2, 34, 2, 2, 4]),
        input(dtype, &[2, 7, 2, 4]),
        input(dtype, &[2, 7, 2, 3]),
        input(DType::I32, &[1, 34]),
        input(DType::I32, &[2, 34]),
    );
    operands.bias = Some(input(dtype, &[1, 2, 2, 34, 7]));
    operands.seeds = Some(DropoutSeeds {
        queries: input(DType::U32, &[2, 2, 2, 34]),
        keys: input(DType::U32, &[7]),
    });
    let cotangents = [input(dtype, &[2, 34, 2, 2, 3]), input(dtype.accumulator(), &[2, 34, 2, 2])];
    let operands = operands.into_vec();
    let forward = composite(b, Composite::FusedAttention(op), &operands);
    let gradient = Composite::FusedAttentionGradient(AttentionGradient::new(op, true));
    let backward = composite(b, gradient, &[&operands[..], &forward, &cotangents].concat());
    [forward, backward].concat()
}

fn rows(b: &mut Builder, dtype: DType) -> Vec<Value> {
    let [x, dy, scale, shift] =
        [&[2, 5, 9][..], &[2, 5, 9], &[9], &[9]].map(|shape| b.input(Type::new(dtype, shape)));
    let mut outputs = Vec::new();
    for centred in [false, true] {
        let norm = Composite::Norm { epsilon: Real(1e-3), centred };
        let forward = composite(b, norm, &[x, scale, shift][..2 + usize::from(centred)]);
        outputs.extend(composite(
            b,
            Composite::NormBackward { centred },
            &[x, scale, forward[1], forward[2], dy],
        ));
        outputs.extend(forward);
    }
    let targets = indices(b, &[2, 5]);
    for valid in [0, 6, 9] {
        let valid = b.scalar(DType::I32, valid);
        outputs.extend(composite(b, Composite::CrossEntropy, &[x, targets, valid]));
    }
    let [lse, picked] = [2, 1].map(|back| outputs[outputs.len() - back]);
    outputs.extend(composite(b, Composite::CrossEntropyBackward, &[x, targets, lse, lse, picked]));
    outputs
}

fn region(build: impl FnOnce(&mut Builder) -> Vec<Value>) -> Arc<Graph> {
    Arc::new(graph(build).expect("the kit's regions are well typed"))
}

fn sorting(b: &mut Builder) -> Vec<Value> {
    let x = floats(b, &[4, 12]);
    let source = floats(b, &[2, 5]);
    let places = b.iota(&[4, 12], 1);
    let ascending = region(|b| {
        let [left, right, ..] = [floats, floats, indices, indices].map(|input| input(b, &[]));
        vec![b.compare(Direction::Lt, left, right)]
    });
    let both = region(|b| {
        let [total, last, x, place] = [floats, indices, floats, indices].map(|input| input(b, &[]));
        vec![b.add(total, x), b.binary(BinaryOp::Max, last, place)]
    });
    let zeros = [DType::F32, DType::I32].map(|dtype| b.scalar(dtype, 0));
    let window = [2, 3].map(|size| WindowDim { stride: 2, ..WindowDim::new(size) }).into();
    [
        b.node(Op::Sort(1), &[x, places], vec![ascending]),
        b.node(Op::TopK(3), &[x], Vec::new()),
        b.node(
            Op::Reduce { dims: vec![1], reducer: Reducer::Region },
            &[x, places, zeros[0], zeros[1]],
            vec![both],
        ),
        b.node(Op::SelectAndScatter { window, select: Direction::Ge }, &[x, source], Vec::new()),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn control(b: &mut Builder) -> Vec<Value> {
    let state = |b: &mut Builder| [indices(b, &[]), floats(b, &[6]), floats(b, &[6])];
    let condition = region(|b| {
        let [count, ..] = state(b);
        vec![b.compare_scalar(Direction::Lt, count, 5)]
    });
    let body = region(|b| {
        let [count, older, newer] = state(b);
        vec![b.with_scalar(BinaryOp::Add, count, 1), newer, b.add(older, newer)]
    });
    let branch = |op| {
        region(|b| {
            let x = floats(b, &[6]);
            vec![b.with_scalar(op, x, 3)]
        })
    };
    let start = [b.scalar(DType::I32, 0), floats(b, &[6]), floats(b, &[6])];
    let end = b.node(Op::While, &start, vec![condition, body]);
    let mut outputs = b.node(Op::Barrier, &end, Vec::new()).into_vec();
    for index in [0, 1, -1] {
        let index = b.scalar(DType::I32, index);
        outputs.extend(b.node(
            Op::Case,
            &[index, end[2]],
            vec![branch(BinaryOp::Add), branch(BinaryOp::Mul)],
        ));
    }
    outputs
}
