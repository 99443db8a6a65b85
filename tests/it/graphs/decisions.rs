//! What the partitioner sends for everyday patterns. Every program is also checked for its values.

use expect_test::{Expect, expect};
use meshloom::Spec;
use meshloom::ir::{Graph, Literal};
use meshloom::spmd::{Error, Request, Work, partition};

use super::harness::{check, mesh};

/// `specs` lists the inputs' and then the outputs'. Those left out are open.
fn request(graph: &Graph, axes: &str, specs: &[&str]) -> Request {
    let mut request = Request::new(graph, mesh(axes));
    let mesh = mesh(axes);
    for (constraint, spec) in request.inputs.iter_mut().chain(&mut request.outputs).zip(specs) {
        *constraint = spec.parse::<Spec>().unwrap().resolve(&mesh, constraint.dims.len()).unwrap();
    }
    request
}

fn sends(axes: &str, specs: &[&str], text: &str, expected: Expect) {
    let graph: Graph = text.parse().unwrap();
    let request = request(&graph, axes, specs);
    let inputs = graph
        .types(graph.inputs())
        .into_iter()
        .map(|ty| Literal::from_fn(ty, |at| (at * 7 % 11) as f64 - 3.0));
    let (program, _) = check("reference", &graph, &request, &Vec::from_iter(inputs));
    let transfers = Work::of(&program.graph, &request.target).transfers;
    expected.assert_eq(
        &Vec::from_iter(transfers.iter().map(|own| format!("{} {}", own.kind, own.bytes)))
            .join(", "),
    );
}

const PRODUCT: &str = "Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32)";

#[test]
fn pending_sums_are_added_first_and_then_scattered() {
    let text = format!(
        "(%a: f32[8,16], %b: f32[16,8], %c: f32[16,8]) {{
            %ab = {PRODUCT} %a, %b
            %ac = {PRODUCT} %a, %c
            %sum = Binary(Add) %ab, %ac
            return %sum
        }}"
    );
    sends("x=4", &["(_,x)", "(x,_)", "(x,_)", "(x,_)"], &text, expect!["reduce_scatter 192"]);
}

#[test]
fn small_sums_travel_together_and_a_reshard_is_reused() {
    let text = "(%a: f32[8,4]) {
        %square = Binary(Mul) %a, %a
        %sum = Reduce(dims:[0],reducer:Sum) %a
        %squares = Reduce(dims:[0],reducer:Sum) %square
        %ratio = Binary(Max) %sum, %squares
        %again = Unary(Tanh) %sum
        return %ratio, %again
    }";
    sends("x=2", &["(x,_)", "(_)", "(_)"], text, expect!["all_reduce 32"]);
}

#[test]
fn a_reshape_into_heads_is_free_through_sub_axes() {
    let text = "(%x: f32[3,16]) {
        %heads = Reshape([3,2,8]) %x
        %gated = Unary(Tanh) %heads
        %back = Reshape([3,16]) %gated
        return %back
    }";
    sends("x=4", &["(_,x)", "(_,x)"], text, expect![""]);
}

#[test]
fn a_window_fetches_only_its_halo() {
    let window = "(size:3,stride:1,dilation:1,padding:(low:1,high:1,interior:0))";
    let text = format!(
        "(%x: f32[64]) {{\n%y = ReduceWindow(window:[{window}],reducer:Max) %x\nreturn %y\n}}"
    );
    sends("x=4", &["(x)", "(x)"], &text, expect!["permute 4, permute 4"]);
}

#[test]
fn a_rotation_is_one_permute() {
    let text = "(%x: f32[64]) {
        %tail = Slice(start:[61],shape:[3],strides:[1]) %x
        %head = Slice(start:[0],shape:[61],strides:[1]) %x
        %rolled = Concat(0) %tail, %head
        return %rolled
    }";
    sends("x=4", &["(x)", "(x)"], text, expect!["permute 12"]);
    sends("x=3", &["(x)", "(x)"], text, expect!["permute 12"]);
}

#[test]
fn a_split_table_is_never_gathered() {
    let lookup = "(%table: f32[101,8], %ids: i32[3]) {\n%rows = Gather((indexed:[0],batch:[])) %table, %ids\nreturn %rows\n}";
    sends("x=4", &["(x,_)", "(_)", "(_,_)"], lookup, expect!["all_reduce 144"]);
}

#[test]
fn changing_the_split_dimension_moves_each_element_once() {
    let identity = "(%x: f32[8,8,8]) {\nreturn %x\n}";
    sends("x=4", &["(x,_,_)", "(_,x,_)"], identity, expect!["all_to_all 384"]);
    sends(
        "x=4,y=2",
        &["(y,_,x)", "(_,(x,y),_)"],
        identity,
        expect!["all_to_all 192, all_to_all 128"],
    );
    sends("x=2,y=2", &["(x,y,_)", "(y,x,_)"], identity, expect!["permute 512"]);
}

#[test]
fn a_full_gather_is_reported_or_forbidden() {
    let text = "(%x: f32[64]) {
        %sorted = Sort(0) %x
            (%a: f32[], %b: f32[]) {
                %less = Compare(Lt) %a, %b
                return %less
            }
        return %sorted
    }";
    let graph: Graph = text.parse().unwrap();
    let mut request = request(&graph, "x=4", &["(x)"]);
    let origin =
        &Work::of(&partition(&graph, &request).unwrap().graph, &request.target).transfers[0].origin;
    expect!["text:2: sort needs the whole f32[64], which is split as (x)"].assert_eq(&format!(
        "{}: {}",
        origin.source,
        origin.reason.as_ref().unwrap()
    ));
    request.forbid_full_gathers = true;
    let error = partition(&graph, &request).unwrap_err();
    assert!(
        matches!(error, Error::FullGather { .. })
            && error.to_string().contains("text:2: `sort` would gather all 256 bytes")
    );
}
