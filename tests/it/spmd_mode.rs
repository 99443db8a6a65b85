//! Switching SPMD mode on and off.

use meshloom::prelude::*;

use crate::support::*;

fn start_with_four_devices() {
    Runtime::start(settings(&[("CPU_NUM_DEVICES", "4")])).unwrap().make_current();
}

fn devices(tensor: &Tensor) -> Vec<usize> {
    tensor.local_shards().unwrap().iter().map(|shard| shard.device.id()).collect()
}

fn transfers() -> [u64; 3] {
    [
        Metric::TransferToDeviceTime,
        Metric::TransferFromDeviceTime,
        Metric::TransferBetweenDevicesTime,
    ]
    .map(count)
}

#[test]
fn switching_moves_nothing_and_each_mode_compiles_once() {
    start_with_four_devices();
    let square = compile(|x: &Tensor| x.matmul(x));
    let old = iota([2, 2]).to_device(Device::new("cpu", 1));
    let sharded = iota([2, 2]).mark_sharding(&mesh("x=4"), spec!["x", _]);
    (old.clone(), sharded.clone()).wait().unwrap();
    for _ in 0..3 {
        let before = transfers();
        use_spmd(SpmdOptions::new()).unwrap();
        assert!(is_spmd());
        let spread = square.call(&sharded).unwrap();
        disable_spmd().unwrap();
        assert!(!is_spmd());
        let single = square.call(&old).unwrap();
        assert_eq!(transfers(), before);
        assert_eq!(
            [devices(&old), devices(&single), devices(&spread)],
            [vec![1], vec![1], vec![0, 1, 2, 3]]
        );
        [spread, single].iter().for_each(|result| assert_values(result, [2, 3, 6, 11]));
    }
    assert_eq!(count(Metric::UncachedCompile), 2);

    assert_values(&(&old + &sharded), [0, 2, 4, 6]);
    assert_eq!([devices(&old), devices(&sharded.to_device(Device::new("cpu", 3)))], [[1], [3]]);
}

#[test]
fn the_mode_decides_where_unmarked_tensors_live_and_a_scope_restores_it() {
    start_with_four_devices();
    let home = || devices(&(iota([2]) + 1));
    assert_eq!(home(), [0]);
    {
        let _spmd = spmd_scope(SpmdOptions::new()).unwrap();
        assert_eq!(home(), [0, 1, 2, 3]);
        let _inner = spmd_scope(SpmdOptions::new().mesh(&line(&[3, 2]))).unwrap();
        assert_eq!(home(), [2, 3]);
    }
    assert_eq!((is_spmd(), home()), (false, vec![0]));
    Runtime::start(settings(&[("XLA_USE_SPMD", "1"), ("CPU_NUM_DEVICES", "3")]))
        .unwrap()
        .make_current();
    assert_eq!((is_spmd(), home()), (true, vec![0, 1, 2]));
}

#[test]
fn existing_tensors_are_replicated_only_on_request() {
    start_with_four_devices();
    let old = iota([3]) + 1;
    old.eval().unwrap();
    use_spmd(SpmdOptions::new()).unwrap();
    assert_eq!(devices(&old), [0]);
    use_spmd(SpmdOptions::new().replicate_existing_tensors()).unwrap();
    assert_eq!((devices(&old), count(Metric::TransferBetweenDevicesTime)), (vec![0, 1, 2, 3], 3));
    assert_values(&old, 1..4);
}

#[test]
fn two_threads_keep_different_modes() {
    start_with_four_devices();
    let runtime = Runtime::current().unwrap();
    let both_set = std::sync::Barrier::new(2);
    let double = compile(|x: &Tensor| x * 2);
    let work = |spmd: bool| {
        let _current = runtime.enter();
        if spmd { use_spmd(SpmdOptions::new()) } else { disable_spmd() }.unwrap();
        both_set.wait();
        for _ in 0..10 {
            let result = double.call(&iota([2])).unwrap();
            assert_eq!(
                (is_spmd(), devices(&result).len(), values(&result)),
                (spmd, if spmd { 4 } else { 1 }, vec![0.0, 2.0])
            );
        }
    };
    std::thread::scope(|scope| [true, false].map(|spmd| drop(scope.spawn(move || work(spmd)))));
    assert_eq!((double.traces(), is_spmd()), (2, false));
}

#[test]
fn harmless_calls_may_come_in_any_order() {
    for mut order in 0..24 {
        start_with_four_devices();
        let mut calls: Vec<fn()> = vec![
            || Key::new(1).wait().unwrap(),
            || assert_eq!(Runtime::current().unwrap().home().devices()[0].id(), 0),
            || assert_eq!(Runtime::current().unwrap().client().name(), "cpu"),
            || use_spmd(SpmdOptions::new()).unwrap(),
        ];
        for left in (1..=4).rev() {
            calls.remove(order % left)();
            order /= left;
        }
        let split = Tensor::ones([8, 4]).mark_sharding(&mesh("x=4"), spec!["x", _]);
        assert_values(&Tensor::ones([4, 8]).matmul(&split), [8; 16]);
    }
}

#[test]
fn a_tensor_for_another_backend_is_refused_until_it_is_moved() {
    let on_cpu = iota([2]).mark_sharding(&start("x=2"), spec!["x"]);
    on_cpu.wait().unwrap();
    let _current = Runtime::new("reference").unwrap().enter();
    assert_says((&on_cpu + 1).eval(), &["`cpu`", "`reference`"]);
    assert_values(&(on_cpu.to_device(Device::new("reference", 0)) + 1), [1, 2]);
}

#[test]
fn every_way_into_auto_sharding_splits_large_weights() {
    let weights = || [0, 1].map(|_| Tensor::full(DType::F32, [1024, 1024], 1.0 / 1024.0));
    let assert_split = |mut weights: [Tensor; 2], options| {
        let step =
            compile_mut(|[a, b]: &mut [Tensor; 2], x: &Tensor| x.matmul(a).matmul(b).mean(..))
                .with(options);
        (0..2).for_each(|_| {
            assert_values(&step.call(&mut weights, &Tensor::ones([8, 1024])).unwrap(), [1])
        });
        assert!(
            weights.iter().all(|weight| !weight.placement().unwrap().sharding().is_replicated())
        );
        assert_eq!((step.traces(), devices(&weights[0]).len()), (1, 4));
    };
    for variables in [
        [("XLA_SPMD_AUTO", "1"), ("CPU_NUM_DEVICES", "4")],
        [("XLA_AUTO_SPMD", "1"), ("XLA_AUTO_SPMD_MESH", "2,2")],
    ] {
        Runtime::start(settings(&variables)).unwrap().make_current();
        assert_split(weights(), CaptureOptions::new());
    }
    start_with_four_devices();
    assert_split(weights(), CaptureOptions::new().mesh(&mesh("x=4")).auto());
    assert_split(
        distribute_module(&weights(), &mesh("x=4"), &auto_policy()).unwrap(),
        CaptureOptions::new(),
    );
    use_spmd(SpmdOptions::new().auto()).unwrap();
    assert_split(weights(), CaptureOptions::new());
}
