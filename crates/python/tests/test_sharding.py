"""Marks, policies, modes and plans."""

import functools

import meshloom
import pytest
import torch
import transformers
from support import DEVICE, adamw, blocks, by_rows, compare, compiled, decoder, mesh, train

MEGATRON = {"**.q_proj.weight": ("y", None), "**.k_proj.weight": ("y", None)}
MEGATRON |= {"**.v_proj.weight": ("y", None), "**.o_proj.weight": (None, "y")}
MEGATRON |= {"**.up_proj.weight": ("y", None), "**.gate_proj.weight": ("y", None)}
MEGATRON |= {"**.down_proj.weight": (None, "y")}


def shard_shapes(tensor):
    return [tuple(shard.shape) for shard in meshloom.local_shards(tensor)]


@pytest.mark.parametrize("policy", ["auto", "fsdp", MEGATRON], ids=["auto", "fsdp", "rules"])
def test_every_policy_gives_the_one_device_answer(policy):
    on = mesh(x=2, y=2)
    layout = functools.partial(meshloom.distribute_module, mesh=on, policy=policy)
    run = compare(decoder(), layout, by_rows(on))
    weight = run.model.model.layers[0].mlp.up_proj.weight
    if policy != "auto":
        assert shard_shapes(weight) == [(14, 16)] * 4
        assert shard_shapes(run.optimizer.state[weight]["exp_avg"]) == [(14, 16)] * 4


def test_shards_follow_the_order_of_the_devices_and_need_not_divide():
    on = meshloom.Mesh([2, 0, 1], (3,))
    x = meshloom.mark_sharding(torch.arange(7.0).to(DEVICE), on, (0,))
    assert [shard.tolist() for shard in meshloom.local_shards(x)] == [[3, 4, 5], [6], [0, 1, 2]]
    x += 1
    assert [shard.tolist() for shard in meshloom.local_shards(x)] == [[4, 5, 6], [7], [1, 2, 3]]
    assert meshloom.get_sharding_spec(x) == "(0)"


def test_replicas_stay_equal():
    on = mesh(x=2, y=2)
    run = compare(blocks(), lambda model: meshloom.distribute_module(model, on, {}), by_rows(on))
    for parameter in run.model.parameters():
        first, *others = meshloom.local_shards(parameter)
        assert len(others) == 3 and all(torch.equal(first, other) for other in others)


def test_a_linear_layer_keeps_a_split_batch_and_sequence():
    on = mesh(x=2, y=3)
    layer = torch.nn.Linear(5, 7)
    x = torch.randn(4, 6, 5)
    expected = layer(x)
    before = meshloom.metrics()["UncachedCompile"]
    meshloom.configure(traffic_budget=0)
    with torch.no_grad():
        found = layer.to(DEVICE)(meshloom.mark_sharding(x.to(DEVICE), on, ("x", "y", None)))
    assert shard_shapes(found) == [(2, 2, 7)] * 6
    assert meshloom.metrics()["UncachedCompile"] == before + 1
    torch.testing.assert_close(found.cpu(), expected)


@pytest.mark.parametrize("layout", [None, compiled], ids=["lazy", "compiled"])
def test_a_mark_on_an_activation_is_a_constraint(layout):
    on = mesh(x=2)

    def mark(module, inputs, x):
        return meshloom.mark_sharding(x, on, (None, None, "x"))

    def lay_out(model):
        model.layers[1][1].register_forward_hook(mark)
        return layout and torch.compile(model, backend="meshloom", fullgraph=True)

    compare(blocks(), lay_out)
    assert "f32[6,3,10]" in meshloom.plan().programs()[0]


def test_the_plan_names_the_line_and_module_of_each_collective():
    on = mesh(x=2)
    train(blocks(rows=64), DEVICE, lambda m: meshloom.distribute_module(m, on, "fsdp"), by_rows(on))
    plan = meshloom.plan()
    gathers = [c for c in plan.to_dict()["collectives"] if c["kind"] == "all_gather"]
    assert any("support.py:" in c["source"] and c["path"] == "layers.2.0.weight" for c in gathers)
    assert plan.to_dict()["shardings"]["model.layers.0.0.weight"] == "(x,_)"
    assert "(layers.*.*.weight)" in str(plan) and "layers.*.*.weight" in plan.to_html()


@pytest.mark.parametrize("kind", [adamw, functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9)])
def test_zero1_splits_the_state_and_changes_no_value(kind):
    on = mesh(x=2)

    def optimizer(parameters):
        plain = kind(parameters)
        return plain if parameters[0].is_cpu else meshloom.zero1(plain, on, "x")

    layout = functools.partial(meshloom.distribute_module, mesh=on, policy={})
    run = compare(blocks(), layout, by_rows(on), optimizer=optimizer)
    weight = run.model.layers[0][0].weight
    assert shard_shapes(weight) == [(20, 8)] * 2
    state = [x for x in run.optimizer.state[weight].values() if x.dim()]
    assert state and all(shard_shapes(x) == [(10, 8)] * 2 for x in state)


@pytest.mark.parametrize("threshold", [2, 50])
def test_past_the_recheck_threshold_a_new_layout_is_resharded_and_compiles_nothing(threshold):
    on = mesh(x=2)
    meshloom.configure(recheck_threshold=threshold)
    specs = iter([("x", None, None)] * 12 + [(None, None, "x")] * 2)
    run = compare(
        blocks(hidden=threshold),
        lambda model: meshloom.distribute_module(model, on, "fsdp"),
        lambda tensor: meshloom.mark_sharding(tensor, on, next(specs)),
        steps=7,
        raw=False,
    )
    last = run.counts[-1]
    assert (last["UncachedCompile"], last["InputReshards"]) == (
        (0, 2) if threshold == 2 else (1, 0)
    )


def test_spmd_mode_decides_where_unmarked_tensors_live():
    def copies():
        return len(meshloom.local_shards(torch.ones(3).to(DEVICE) + 1))

    early = torch.ones(3, device=DEVICE) * 2
    meshloom.sync()
    meshloom.use_spmd(mesh=mesh(x=3))
    assert (meshloom.is_spmd(), copies(), len(meshloom.local_shards(early))) == (True, 3, 1)
    compare(blocks())
    meshloom.use_spmd(replicate_existing_tensors=True)
    assert len(meshloom.local_shards(early)) == 3
    meshloom.disable_spmd()
    assert (meshloom.is_spmd(), copies()) == (False, 1)


def test_two_models_on_different_devices_share_a_sync():
    x = meshloom.mark_sharding(torch.ones(4).to(DEVICE), meshloom.Mesh([0, 1], (2,)), (0,))
    y = meshloom.mark_sharding(torch.ones(6, device=DEVICE), meshloom.Mesh([4, 3, 2], (3,)), (0,))
    x, y = x * 2, y * 3
    meshloom.sync()
    assert (shard_shapes(x), shard_shapes(y)) == ([(2,)] * 2, [(2,)] * 3)
    assert (x.sum().item(), y.sum().item()) == (8, 18)


def test_a_model_far_larger_than_the_host_is_built_marked_and_planned():
    sizes = {"hidden_size": 16384, "intermediate_size": 65536, "vocab_size": 512_000}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, num_attention_heads=128)
    before = meshloom.metrics()
    with torch.device(DEVICE):
        model = transformers.LlamaForCausalLM(config)
    on = mesh(x=64)
    meshloom.distribute_module(model, on, "fsdp")
    ids = by_rows(on)(torch.zeros(64, 16, dtype=torch.long).to(DEVICE))
    model(ids, labels=ids, use_cache=True).loss.backward()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert weights > 100e9
    assert meshloom.plan("gpu:h100:8x8").to_dict()["peak_bytes_per_device"] < weights / 10
    assert meshloom.metrics()["ExecuteReplicatedTime"] == before["ExecuteReplicatedTime"]
    # Nothing may be left for a later launch.
    for parameter in model.parameters():
        parameter.grad = None
        parameter.data = torch.empty(0)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: meshloom.Mesh(range(3), (2, 2)), "4"),
        (lambda x: meshloom.Mesh([0, 0], (2,)), "twice"),
        (lambda x: meshloom.Mesh(range(2), (2,), ("x", "y")), "do not fit"),
        (lambda x: meshloom.mark_sharding(x, mesh(x=2), ("z", None)), "z"),
        (lambda x: meshloom.mark_sharding(x, mesh(x=2), ("x",)), "f32"),
        (lambda x: meshloom.mark_sharding(x, mesh(x=2), "x"), "a spec is a tuple"),
        (lambda x: meshloom.mark_sharding(x.cpu(), mesh(x=2), ("x", None)), "is on cpu"),
        (lambda x: meshloom.distribute_module(torch.nn.Linear(2, 2), mesh(x=2), "fsdp"), "on cpu"),
        (
            lambda x: meshloom.distribute_module(
                torch.nn.Linear(2, 2).to(DEVICE), mesh(x=2), {"wieght": ("x", None)}
            ),
            "wieght",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(meshloom.Error, match=message):
        mistake(torch.ones(2, 2, device=DEVICE))


def test_optimizer_state_that_is_loaded_from_the_host_gets_its_parameters_layout():
    saved = train(blocks(), "cpu").optimizer.state_dict()
    model = meshloom.distribute_module(blocks().model.to(DEVICE), mesh(x=2), "fsdp")
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved)
    shards = meshloom.local_shards(optimizer.state[model.layers[0][0].weight]["exp_avg"])
    torch.testing.assert_close(shards, list(saved["state"][0]["exp_avg"].chunk(2)))
