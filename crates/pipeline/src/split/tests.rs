//! The split of a differentiated step, from text to text.

use std::fmt::Write;

use expect_test::{Expect, expect};
use meshloom_ir::Graph;
use meshloom_mesh::{Device, Mesh};
use meshloom_spmd::{Request, partition};

use crate::stage_mesh::StageMesh;
use crate::{Lowered, Step, Timetable, schedule_named};

/// `tanh(x @ w0) @ w1` in two stages, with a backward pass and an update. To keep it short, `tanh` has a
/// made-up derivative.
const STEP: &str = "(%w0: f32[2,3], %w1: f32[3,4], %x: f32[5,2], %microbatch: i32[]) {
    %z = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %x, %w0    @ stage=0
    %h = Unary(Tanh) %z                                             @ stage=0
    %y = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %h, %w1    @ stage=1
    %dy = Unary(Neg) %y                                             @ stage=1 phase=backward
    %dh = Dot(dims:(batch:[],contract:[(1,1)]),dtype:F32) %dy, %w1  @ stage=1 phase=backward
    %dw1 = Dot(dims:(batch:[],contract:[(0,0)]),dtype:F32) %h, %dy  @ stage=1 phase=backward
    %sum1 = Accumulate %dw1                                         @ stage=1 phase=backward
    %dz = Binary(Mul) %dh, %h                                       @ stage=0 phase=backward
    %dw0 = Dot(dims:(batch:[],contract:[(0,0)]),dtype:F32) %x, %dz  @ stage=0 phase=backward
    %sum0 = Accumulate %dw0                                         @ stage=0 phase=backward
    %new0 = Binary(Sub) %w0, %sum0
    %new1 = Binary(Sub) %w1, %sum1
    return %new0, %new1
}";

/// On two ranks of one device, with two microbatches.
fn split(schedule: &str) -> Lowered {
    let graph: Graph = STEP.parse().unwrap();
    let mesh = Mesh::new((0..2).map(|id| Device::new("test", id)), [("stage", 2)]).unwrap();
    let stages = StageMesh::new(&mesh, Some("stage")).unwrap();
    let program = partition(&graph, &Request::new(&graph, stages.of_rank(0))).unwrap();
    let timetable = Timetable::new(&*schedule_named(schedule).unwrap(), 2, 2).unwrap();
    super::split(&program, &[(0, 0), (1, 1)], &[], &timetable, &stages).unwrap()
}

/// Shows the programs that run for each microbatch, and each rank's steps.
fn check(schedule: &str, expected: Expect) {
    let lowered = split(schedule);
    let mut text = String::new();
    for task in &lowered.tasks {
        if let Some((stage, kind)) = task.part {
            write!(text, "stage {stage}, {kind:?}\n{}", task.graph).unwrap();
        }
    }
    let describe = |step: &Step| match step {
        Step::Run { task, .. } => match lowered.tasks[*task].part {
            Some((_, kind)) => kind.letter().to_string(),
            None => "once".into(),
        },
        Step::Send { message, .. } => format!("send#{message}"),
        Step::Receive { message, .. } => format!("receive#{message}"),
    };
    for (index, rank) in lowered.ranks.iter().enumerate() {
        let steps: Vec<_> = rank.steps.iter().map(describe).collect();
        writeln!(text, "rank {index}: {}", steps.join(" ")).unwrap();
    }
    expected.assert_eq(&text);
}

#[test]
fn each_stage_has_a_forward_and_a_backward_task() {
    check(
        "1f1b",
        expect![[r#"
        stage 0, Forward
        (%0: f32[2,3], %1: f32[5,2]) {
          %2 = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %1, %0 : f32[5,3]
          %3 = Unary(Tanh) %2 : f32[5,3]
          return %3
        }
        stage 0, Backward
        (%0: f32[5,2], %1: f32[5,3], %2: f32[5,3], %3: f32[2,3]) {
          %4 = Binary(Mul) %2, %1 : f32[5,3] @ phase=backward
          %5 = Dot(dims:(batch:[],contract:[(0,0)]),dtype:F32) %0, %4 : f32[2,3] @ phase=backward
          %6 = Binary(Add) %3, %5 : f32[2,3] @ phase=backward
          return %6
        }
        stage 1, Forward
        (%0: f32[3,4], %1: f32[5,3]) {
          %2 = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %1, %0 : f32[5,4]
          return %2
        }
        stage 1, Backward
        (%0: f32[3,4], %1: f32[5,3], %2: f32[5,4], %3: f32[3,4]) {
          %4 = Unary(Neg) %2 : f32[5,4] @ phase=backward
          %5 = Dot(dims:(batch:[],contract:[(1,1)]),dtype:F32) %4, %0 : f32[5,3] @ phase=backward
          %6 = Dot(dims:(batch:[],contract:[(0,0)]),dtype:F32) %1, %4 : f32[3,4] @ phase=backward
          %7 = Binary(Add) %3, %6 : f32[3,4] @ phase=backward
          return %5, %7
        }
        rank 0: once F send#2 F send#3 receive#0 B receive#1 B once
        rank 1: once receive#2 F B send#0 receive#3 F B send#1 once
    "#]],
    );
}

#[test]
fn zero_bubble_defers_the_weight_gradients_and_nothing_that_feeds_them() {
    check(
        "zero-bubble",
        expect![[r#"
        stage 0, Forward
        (%0: f32[2,3], %1: f32[5,2]) {
          %2 = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %1, %0 : f32[5,3]
          %3 = Unary(Tanh) %2 : f32[5,3]
          return %3
        }
        stage 0, InputGradient
        (%0: f32[5,3], %1: f32[5,3]) {
          %2 = Binary(Mul) %1, %0 : f32[5,3] @ phase=backward
          return %2
        }
        stage 0, WeightGradient
        (%0: f32[5,2], %1: f32[5,3], %2: f32[2,3]) {
          %3 = Dot(dims:(batch:[],contract:[(0,0)]),dtype:F32) %0, %1 : f32[2,3] @ phase=backward
          %4 = Binary(Add) %2, %3 : f32[2,3] @ phase=backward
          return %4
        }
        stage 1, Forward
        (%0: f32[3,4], %1: f32[5,3]) {
          %2 = Dot(dims:(batch:[],contract:[(1,0)]),dtype:F32) %1, %0 : f32[5,4]
          return %2
        }
        stage 1, InputGradient
        (%0: f32[3,4], %1: f32[5,4]) {
          %2 = Unary(Neg) %1 : f32[5,4] @ phase=backward
          %3 = Dot(dims:(batch:[],contract:[(1,1)]),dtype:F32) %2, %0 : f32[5,3] @ phase=backward
          return %2, %3
        }
        stage 1, WeightGradient
        (%0: f32[5,3], %1: f32[5,4], %2: f32[3,4]) {
          %3 = Dot(dims:(batch:[],contract:[(0,0)]),dtype:F32) %0, %1 : f32[3,4] @ phase=backward
          %4 = Binary(Add) %2, %3 : f32[3,4] @ phase=backward
          return %4
        }
        rank 0: once F send#2 F send#3 receive#0 I W receive#1 I W once
        rank 1: once receive#2 F I send#0 receive#3 F I send#1 W W once
    "#]],
    );
}
