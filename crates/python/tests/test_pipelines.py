"""Pipelines give the whole batch's loss and gradients."""

import copy
import gc
import pickle

import meshloom
import pytest
import torch
from support import DEVICE, Task, blocks, by_rows, compare, compiled, decoder, launches, mesh, train
from torch import nn


@pytest.mark.parametrize(
    "schedule", ["gpipe", "1f1b", "interleaved", "zero-bubble", "zero-bubble-v"]
)
def test_every_schedule_with_a_loss_outside_the_model(schedule):
    on = mesh(stage=2, x=2)

    def layout(model):
        meshloom.distribute_module(model, on, "fsdp")
        return meshloom.Pipeline(model, on, num_microbatches=4, schedule=schedule)

    run = compare(blocks(), layout, by_rows(on), steps=4)
    assert [launches(count) for count in run.counts] == [1] * 4
    assert run.counts[-1]["UncachedCompile"] == 0


@pytest.mark.parametrize("wrap", [lambda model: model, compiled], ids=["lazy", "compiled"])
def test_a_cut_by_name_with_ignored_labels_and_a_tied_head(wrap):
    on = mesh(stage=2, x=2)

    def layout(model):
        meshloom.distribute_module(model, on, "auto")
        return wrap(meshloom.Pipeline(model, on, ["model.layers.0"], num_microbatches=4))

    run = compare(decoder(num_hidden_layers=3, tie_word_embeddings=True), layout)
    assert meshloom.plan().to_dict()["pipeline"]["cuts"] == ["model.layers.0"]
    # Each weight is on the two devices of its stage only.
    assert {len(meshloom.local_shards(p)) for p in run.model.parameters()} == {2}


def test_accumulation_and_a_read_before_the_update():
    task = decoder()

    def body(run, batch):
        for half in range(2):
            loss = run(**{name: tensor[half::2] for name, tensor in batch.items()}).loss
            (loss / 2).backward()
            assert loss.item() > 0
        return loss

    run = compare(
        task, lambda m: meshloom.Pipeline(m, mesh(stage=2), num_microbatches=2), body=body
    )
    assert {len(meshloom.local_shards(p)) for p in run.model.parameters()} == {1}


def test_recomputation_and_a_model_that_was_built_on_the_device():
    task = decoder(num_hidden_layers=4, use_cache=False)

    def layout(model):
        for parameter in model.parameters():
            parameter.data = parameter.data * 1
        model.gradient_checkpointing_enable()
        return meshloom.Pipeline(model, mesh(stage=2), ["model.layers.2"], num_microbatches=2)

    compare(task, layout)
    assert "phase=recompute" in "".join(meshloom.plan().programs())


def test_a_layer_that_runs_many_times_is_cut_between_its_runs():
    task = blocks(count=1)
    task.model.layers = nn.ModuleList([task.model.layers[0]] * 4)
    compare(task, lambda model: meshloom.Pipeline(model, mesh(stage=2), num_microbatches=2))


def test_evaluation_is_pipelined_too():
    task = decoder()
    expected = task.model(**task.batch)
    pipeline = meshloom.Pipeline(task.model.to(DEVICE), mesh(stage=2), num_microbatches=4).eval()
    with torch.no_grad():
        found = pipeline(**{name: tensor.to(DEVICE) for name, tensor in task.batch.items()})
    assert meshloom.plan().to_dict()["pipeline"]["stages"] == 2
    torch.testing.assert_close(
        [found.loss.cpu(), found.logits.cpu()], [expected.loss, expected.logits]
    )
    assert not task.model.training and pipeline.config is task.model.config
    assert pipeline.state_dict().keys() == task.model.state_dict().keys()


def test_logits_serve_within_the_step_and_say_why_they_do_not_after_it():
    task = decoder()
    expected = task.model(**task.batch).logits.argmax(-1)
    pipeline = meshloom.Pipeline(task.model.to(DEVICE), mesh(stage=2), num_microbatches=2)
    outputs = pipeline(**{name: tensor.to(DEVICE) for name, tensor in task.batch.items()})
    outputs.loss.backward()
    assert torch.equal(outputs.logits.argmax(-1).cpu(), expected)
    with pytest.raises(meshloom.Error, match="a pipeline does not keep its activations"):
        outputs.logits.cpu()


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def test_what_a_pipeline_cannot_do_is_refused_by_name():
    def pipelined(task, **settings):
        def layout(model):
            return meshloom.Pipeline(model, mesh(stage=2), num_microbatches=2, **settings)

        train(task, DEVICE, layout)

    with pytest.raises(meshloom.Error, match=r"no parameter under `layer\.1`"):
        pipelined(blocks(), pipeline_cuts=["layer.1"])
    with pytest.raises(meshloom.Error, match="1f1b"):
        pipelined(blocks(), schedule="1f2b")

    rounded = blocks()
    rounded.model.layers[1].register_forward_hook(lambda module, inputs, x: Rounding.apply(x))
    with pytest.raises(meshloom.Error, match=r"the `autograd\.Function` Rounding"):
        pipelined(rounded)

    normed = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    with pytest.raises(meshloom.Error, match=r"support.py:\d+.*statistic over the whole batch"):
        pipelined(Task(normed, {"x": torch.randn(4, 3), "target": torch.randn(4, 3)}))
    compare(blocks())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_pipeline_has_its_own_weights_and_the_same_stages(clone):
    task = blocks()
    expected = train(task, "cpu")
    model = copy.deepcopy(task.model).to(DEVICE)
    original = meshloom.Pipeline(model, mesh(stage=2), ["layers.1"], num_microbatches=2)
    twin = clone(original)
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    loss = task.loss(twin, {name: x.to(DEVICE) for name, x in task.batch.items()})
    loss.backward()
    optimizer.step()
    assert len(meshloom.plan().programs()) > 1
    assert loss.item() == pytest.approx(expected.losses[0], abs=1e-5)
    before = task.model.layers[0][0].weight
    assert torch.equal(original.layers[0][0].weight.cpu(), before)
    assert not torch.equal(twin.layers[0][0].weight.cpu(), before)


def test_the_caller_sees_what_a_pipeline_does_to_its_input_in_place():
    task = blocks()
    task.model = nn.Sequential(nn.ReLU(inplace=True), task.model)

    def body(run, batch):
        x = batch["x"].clone()
        loss = (run(x) - x).square().mean()
        loss.backward()
        return loss

    def layout(model):
        return meshloom.Pipeline(model, mesh(stage=2), ["1.layers.1"], num_microbatches=2)

    compare(task, layout, body=body)


def test_a_leaf_that_is_made_after_the_call_gets_its_gradient():
    task = blocks()

    def gradient(run, device):
        y = run(task.batch["x"].to(device))
        scale = torch.ones((), device=device, requires_grad=True)
        (y * scale).square().mean().backward()
        return scale.grad.item()

    model = copy.deepcopy(task.model).to(DEVICE)
    run = meshloom.Pipeline(model, mesh(stage=2), num_microbatches=2)
    assert gradient(run, DEVICE) == pytest.approx(gradient(task.model, "cpu"), rel=1e-5)


def test_gradients_outlive_their_model():
    task = blocks()
    model = copy.deepcopy(task.model).to(DEVICE)
    run = meshloom.Pipeline(model, mesh(stage=2), num_microbatches=2)
    run(task.batch["x"].to(DEVICE)).square().mean().backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    del model, run
    gc.collect()
    task.model(task.batch["x"]).square().mean().backward()
    expected = [parameter.grad for parameter in task.model.parameters()]
    torch.testing.assert_close([gradient.cpu() for gradient in gradients], expected)
