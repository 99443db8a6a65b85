//! The threshold after which a compiled function stops looking for new layouts.

use meshloom::prelude::*;

use crate::support::*;

const SUMS: [i32; 4] = [6, 22, 38, 54];

fn row_sums(options: CaptureOptions) -> Compiled<Tensor, Tensor> {
    compile(|x: &Tensor| x.sum(1)).with(options)
}

/// Split by rows, by columns, and by rows over the devices in reverse.
fn layouts() -> [Tensor; 3] {
    let marks = [([0, 1], spec!["x", _]), ([0, 1], spec![_, "x"]), ([1, 0], spec!["x", _])];
    marks.map(|(ids, spec)| iota([4, 4]).mark_sharding(&line(&ids), spec))
}

fn call(function: &Compiled<Tensor, Tensor>, inputs: &[&Tensor]) {
    inputs.iter().for_each(|x| assert_values(&function.call(x).unwrap(), SUMS));
}

#[test]
fn a_change_before_the_threshold_switches_variants_and_resets_the_count() {
    start("x=2");
    let (sums, [rows, columns, _]) = (row_sums(CaptureOptions::new()), layouts());
    call(&sums, &[&rows, &columns, &rows]);
    assert_eq!(
        (sums.traces(), count(Metric::UncachedCompile), count(Metric::InputShardingChecks)),
        (2, 2, 2)
    );
    assert_eq!(sums.misses(), ["`input` changed from (x,_) on mesh x=2 to (_,x) on mesh x=2"]);
    call(&sums, &[&rows; 9]);
    assert_eq!((count(Metric::InputShardingChecks), count(Metric::InputReshards)), (2 + 5, 0));
}

#[test]
fn a_change_after_the_threshold_is_resharded_and_compiles_nothing() {
    start("x=2");
    let (sums, [rows, columns, reversed]) = (row_sums(CaptureOptions::new()), layouts());
    call(&sums, &[&rows; 7]);
    call(&sums, &[&columns, &rows, &reversed, &rows]);
    assert_eq!(
        (sums.traces(), count(Metric::UncachedCompile), count(Metric::InputReshards)),
        (1, 1, 2)
    );
    assert_eq!(columns.placement().unwrap().spec(), spec![_, "x"]);
}

#[test]
fn a_late_change_can_be_an_error_after_which_calls_work() {
    start("x=2");
    let (sums, [rows, columns, reversed]) =
        (row_sums(CaptureOptions::new().refuse_late_layouts()), layouts());
    call(&sums, &[&rows; 7]);
    assert!(matches!(sums.call(&columns), Err(meshloom::Error::LayoutChanged { .. })));
    assert_says(sums.call(&columns), &["`input` is (_,x)", "was (x,_)"]);
    assert_says(sums.call(&reversed), &["devices [1, 0]"]);
    call(&sums, &[&rows]);
}

#[test]
fn the_threshold_comes_from_the_environment_or_an_option() {
    Runtime::start(settings(&[("XLA_DYNAMO_INPUT_SHARDING_CHECK_THRESHOLD", "1")]))
        .unwrap()
        .make_current();
    let [rows, columns, _] = layouts();
    let with = |recheck| CaptureOptions::new().recheck(recheck);
    let cases = [
        (CaptureOptions::new(), 1, 2),
        (CaptureOptions::new(), 2, 1),
        (with(Recheck::Threshold(0)), 1, 1),
        (with(Recheck::Always), 20, 2),
    ];
    for (options, calls, traces) in cases {
        let sums = row_sums(options);
        call(&sums, &vec![&rows; calls]);
        call(&sums, &[&columns]);
        assert_eq!(sums.traces(), traces);
    }
    let bad = meshloom::runtime::Settings::from_variables(|name| {
        name.contains("THRESHOLD").then(|| "soon".into())
    });
    assert_says(bad, &["THRESHOLD is `soon`"]);
}
