//! The verifier, the text form, simplification and factor rules.

use expect_test::{Expect, expect};
use meshloom_ir::{Builder, DType, Graph, Literal, Op, Rule, Scalar, Source, Type, simplify};

fn graph(text: &str) -> Graph {
    text.parse().unwrap()
}

fn check_simplified(text: &str, expected: Expect) {
    expected.assert_eq(&simplify(&graph(text)).unwrap().to_string());
}

#[test]
fn simplification_merges_folds_and_prunes() {
    check_simplified(
        r#"(%x: f32[2,3]) {
            %one = Constant("f32[] 1.0")
            %ones = Broadcast(shape:[2,3],dims:[]) %one
            %same = Binary(Mul) %x, %ones
            %t = Transpose([1,0]) %same
            %back = Transpose([1,0]) %t
            %unused = Unary(Sin) %x
            %a = Unary(Exp) %back
            %b = Unary(Exp) %x
            %sum = Binary(Add) %a, %b
            return %sum
        }"#,
        expect![[r#"
            (%0: f32[2,3]) {
              %1 = Unary(Exp) %0 : f32[2,3]
              %2 = Binary(Add) %1, %1 : f32[2,3]
              return %2
            }
        "#]],
    );
}

#[test]
fn a_barrier_keeps_equal_ops_apart() {
    let text =
        "(%x: f32[2]) {\n%a = Unary(Exp) %x\n%y = Barrier %x\n%b = Unary(Exp) %y\nreturn %a, %b\n}";
    assert_eq!(simplify(&graph(text)).unwrap(), graph(text));
}

#[test]
fn a_sparse_gradient_is_added_in_place() {
    check_simplified(
        r#"(%dense: f32[5], %rows: f32[2], %ids: i32[2]) {
            %zero = Constant("f32[] 0.0")
            %zeros = Broadcast(shape:[5],dims:[]) %zero
            %sparse = Scatter(dims:(indexed:[0],batch:[]),combine:Some(Sum)) %zeros, %rows, %ids
            %sum = Binary(Add) %sparse, %dense
            return %sum
        }"#,
        expect![[r#"
            (%0: f32[5], %1: f32[2], %2: i32[2]) {
              %3 = Scatter(dims:(indexed:[0],batch:[]),combine:Some(Sum)) %0, %1, %2 : f32[5]
              return %3
            }
        "#]],
    );
}

#[test]
fn the_verifier_names_the_line_the_op_and_the_operands() {
    let refused = |call: &str| {
        let text = format!("(%a: f32[2,3], %b: f32[4], %i: i32[4]) {{\n%r = {call}\nreturn %r\n}}");
        format!("{}\n", text.parse::<Graph>().unwrap_err())
    };
    let calls = [
        "Binary(Add) %a, %b",
        "Unary(Exp) %i",
        "Reshape([7]) %a",
        "Transpose([0,0]) %a",
        "Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %a, %b",
        "Gather((indexed:[0],batch:[])) %a, %b",
        "Broadcast(shape:[4,4000000000],dims:[0]) %b",
        "Unary(Exp) %nobody",
    ];
    expect![[r#"
        text:2: add of (f32[2,3], f32[4]): the shapes differ
        text:2: exp of (i32[4]): it is not defined on i32
        text:2: reshape of (f32[2,3]): [7] has another number of elements
        text:2: transpose of (f32[2,3]): dimension 0 is named twice
        text:2: dot of (f32[2,3], f32[4]): dimensions 1 and 0 are paired, but differ in size
        text:2: gather of (f32[2,3], f32[4]): all indices must be i32[4]
        text:2: broadcast of (f32[4]): f32[4,4000000000] has a dimension past the limit of 2147483647
        line 2: expected a value, but %nobody is not defined
    "#]].assert_eq(&calls.map(refused).concat());
}

#[test]
fn a_builder_keeps_its_first_error() {
    let mut b = Builder::new();
    let x = b.inputs([Type::new(DType::F32, [2]), Type::new(DType::F32, [3])]);
    b.origin.source = Source::new("model.rs", 7);
    let bad = b.add(x[0], x[1]);
    let worse = b.op(Op::Reshape(vec![9]), &[bad]);
    assert_eq!(
        b.finish([worse]).unwrap_err().to_string(),
        "model.rs:7: add of (f32[2], f32[3]): the shapes differ"
    );
}

#[test]
fn a_reshape_is_cut_into_common_factors() {
    let factors = |from: &str, to: &str| {
        let graph = graph(&format!("(%x: f32{from}) {{\n%y = Reshape({to}) %x\nreturn %y\n}}"));
        let rule = Rule::of(&graph, &graph.nodes()[0]);
        let factors: Vec<_> =
            rule.factors.iter().map(|own| format!("{:?} {}", own.kind, own.size)).collect();
        format!("{factors:?} {:?} {:?}\n", rule.operands[0], rule.results[0])
    };
    let all = [
        factors("[2,4,3]", "[4,6]"),
        factors("[8,1,32]", "[8,4,8]"),
        factors("[2,3,5]", "[3,2,5]"),
    ];
    expect![[r#"
        ["Pass 2", "Pass 2", "Pass 2", "Pass 3"] [[0], [1, 2], [3]] [[0, 1], [2, 3]]
        ["Pass 8", "Pass 4", "Pass 8"] [[0], [], [1, 2]] [[0], [1], [2]]
        ["Whole 2", "Whole 3", "Whole 3", "Whole 2", "Pass 5"] [[0], [2], [4]] [[1], [3], [4]]
    "#]]
    .assert_eq(&all.concat());
}

#[test]
fn conversions_wrap_round_and_saturate() {
    assert_eq!(Scalar::Int(300).convert(DType::U8), Scalar::Int(44));
    assert_eq!(Scalar::Float(300.7).convert(DType::U8), Scalar::Int(255));
    assert_eq!(Scalar::Float(f64::NAN).convert(DType::I32), Scalar::Int(0));
    assert_eq!(Scalar::Int(257).convert(DType::BF16), Scalar::Float(256.0));
    assert!(Literal::new([3], &[1f32]).unwrap_err().to_string().contains("has 3 elements, but 1"));
}

#[test]
fn attributes_are_printed_parsed_and_compared() {
    let with = |attributes: &str| {
        format!("(%0: f32[2]) {{\n  %1 = Barrier %0 : f32[2]{attributes}\n  return %1\n}}\n")
    };
    let texts = [
        "",
        " @ stage=0",
        " @ stage=1",
        " @ phase=recompute",
        " @ phase=backward",
        " @ phase=backward starts_layer",
        r#" @ path="layers.0""#,
        r#" @ path="layers.1""#,
        r#" @ stage=2 phase=backward path="a \"b\" // @ : %0 = path=\n""#,
    ]
    .map(with);
    let graphs: std::collections::HashSet<_> = texts.iter().map(|text| graph(text)).collect();
    assert_eq!(graphs.len(), texts.len());
    for text in &texts {
        assert_eq!(&graph(text).to_string(), text);
        // The line of an op is no attribute.
        assert!(graphs.contains(&graph(&format!("\n\n{:#}", graph(text)))));
    }
    for wrong in [" @ stage=-1", " @ stage=70000", " @ phase=sideways", " @ path=layers"] {
        let error = with(wrong).parse::<Graph>().unwrap_err().to_string();
        assert!(error.contains("expected attributes"), "{error}");
    }
}
