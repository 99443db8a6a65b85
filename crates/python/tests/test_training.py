"""The ordinary training loop and its variations, against eager PyTorch."""

import functools
import logging

import meshloom
import pytest
import torch
from support import DEVICE, Task, blocks, compare, compiled, decoder, launches, mesh, on_cpu, train
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F

either_way = pytest.mark.parametrize("layout", [None, compiled], ids=["lazy", "compiled"])


def programs():
    return "\n".join(meshloom.plan().programs())


@either_way
def test_a_step_is_one_program_that_a_changing_rate_does_not_compile_again(layout):
    run = compare(blocks(), layout, steps=5, raw=False)
    assert [launches(count) for count in run.counts] == [1] * 5
    assert [count["UncachedCompile"] for count in run.counts[2:]] == [0] * 3


@either_way
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_layers_reach_the_compiler_whole(kind, layout):
    compare(decoder(kind), layout)
    text = programs()
    assert text.count("Composite(FusedAttention(") == 2
    assert text.count("Composite(Norm(") == 5
    assert text.count("Composite(CrossEntropy)") == 1
    assert "Unary(Rsqrt)" not in text


def test_statistics_in_the_loop_neither_split_the_step_nor_need_the_engine():
    task = decoder()
    totals = {}

    def body(run, batch):
        outputs = run(**batch)
        device = outputs.loss.device.type
        totals[device] = totals.get(device, 0) + outputs.loss
        outputs.loss.backward()
        totals[device] += (
            outputs.logits.argmax(-1) == batch["labels"]
        ).sum() + outputs.logits.mean()
        return outputs.loss

    # A pipeline would refuse the engine.
    run = compare(task, lambda model: meshloom.Pipeline(model, mesh(stage=2)), body=body, steps=4)
    torch.testing.assert_close(totals[DEVICE].cpu(), totals["cpu"])
    assert run.counts[-1]["UncachedCompile"] == 0


def test_reading_a_weight_between_backward_and_update_compiles_nothing_further():
    task = blocks()

    def body(run, batch):
        loss = task.loss(run, batch)
        loss.backward()
        assert next(run.parameters()).norm().item() > 0
        return loss

    assert compare(task, body=body, steps=4).counts[-1]["UncachedCompile"] == 0


def test_tensors_in_reference_cycles_do_not_change_the_program():
    task = blocks(hidden=11)
    steps = iter(range(5))

    def body(run, batch):
        loss = task.loss(run, batch)
        if next(steps) >= 2:
            cycle = [loss.detach() * 2]
            cycle.append(cycle)
        loss.backward()
        return loss

    counts = train(task, DEVICE, body=body, steps=5).counts
    assert [count["UncachedCompile"] for count in counts[2:]] == [0] * 3


def test_tied_weights_stay_tied():
    model = compare(decoder(tie_word_embeddings=True)).model
    assert model.lm_head.weight is model.model.embed_tokens.weight


OPTIMIZERS = {
    "sgd": functools.partial(
        torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1
    ),
    "adam": functools.partial(torch.optim.Adam, eps=1e-4, amsgrad=True, weight_decay=0.1),
    "fused-adam": functools.partial(
        torch.optim.Adam, eps=1e-4, amsgrad=True, weight_decay=0.1, fused=True
    ),
    "fused-adamw": functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-4, fused=True),
    "one-by-one": functools.partial(torch.optim.AdamW, eps=1e-4, foreach=False),
    "adagrad": functools.partial(torch.optim.Adagrad, eps=1e-4),
    "adamax": functools.partial(torch.optim.Adamax, eps=1e-4),
    "nadam": functools.partial(torch.optim.NAdam, eps=1e-4),
    "rmsprop": functools.partial(torch.optim.RMSprop, lr=1e-3, eps=1e-4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stock_optimizers(name):
    run = compare(blocks(), optimizer=OPTIMIZERS[name], steps=4, raw=False)
    assert [count["UncachedCompile"] for count in run.counts[2:]] == [0, 0]


def test_an_update_by_hand():
    def fit(device):
        task = blocks()
        model = task.model.to(device)
        for step in range(4):
            loss = task.loss(model, {name: x.to(device) for name, x in task.batch.items()})
            loss.backward()
            assert loss.item() > 0
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 / (step + 1) * parameter.grad
                    parameter.grad.zero_()
        return on_cpu(model.state_dict())

    torch.testing.assert_close(fit(DEVICE), fit("cpu"))


@either_way
def test_accumulation_reads_and_held_logits(layout):
    task = decoder()
    held = []

    def body(run, batch):
        for half in range(2):
            outputs = run(**{name: tensor[half::2] for name, tensor in batch.items()})
            assert outputs.loss.item() > 0
            (outputs.loss / 2).backward()
        held.append(outputs.logits)
        return outputs.loss

    compare(task, layout, body=body)
    torch.testing.assert_close([x.cpu() for x in held[:3]], held[3:], rtol=0, atol=1e-4)


@either_way
def test_buffers_and_evaluation(layout):
    torch.manual_seed(0)
    layers = [nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU(inplace=True)]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2))
    task = Task(model, {"x": torch.randn(5, 2, 6, 6), "target": torch.randn(5, 2)})
    found = compare(task, layout).model.eval()
    expected = train(task, "cpu").model.eval()
    for mode in [torch.no_grad, torch.inference_mode]:
        with mode():
            outputs = found(task.batch["x"].to(DEVICE)).cpu()
            torch.testing.assert_close(outputs, expected(task.batch["x"]), rtol=0, atol=1e-4)


def test_an_evaluation_loop_that_reads_nothing_runs_batch_by_batch():
    task = blocks()
    model = task.model.to(DEVICE)
    before = meshloom.metrics()["UncachedCompile"]
    launched = launches(meshloom.metrics())
    with torch.no_grad():
        outputs = [model(task.batch["x"].to(DEVICE)) for _ in range(12)]
    meshloom.sync()
    assert meshloom.metrics()["UncachedCompile"] - before <= 2
    assert launches(meshloom.metrics()) - launched == 12
    assert torch.equal(outputs[0].cpu(), outputs[-1].cpu())


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


def change_unseen(x):
    x = x * 1
    x.detach().clamp_(-0.5, 0.5)
    return x


def with_hook(x):
    x.register_hook(lambda gradient: 2 * gradient)
    return x


def through_host(x):
    return (x.cpu() * 2).to(x.device)


def after_launch(x):
    meshloom.sync()
    return x


def with_hook_before_node(x):
    x.grad_fn.register_prehook(lambda gradients: (2 * gradients[0],))
    return x


def with_hook_after_node(x):
    x = x.tanh()
    x.grad_fn.register_hook(lambda gradients, _: (2 * gradients[0],))
    return x


def with_other_data(x):
    x = x * 1
    x.data = x.sign() / 100
    return x


@pytest.mark.parametrize(
    "change",
    [
        Reverse.apply,
        change_unseen,
        with_hook,
        with_hook_before_node,
        with_hook_after_node,
        with_other_data,
        through_host,
        after_launch,
    ],
)
def test_what_meshloom_cannot_differentiate_goes_to_pytorchs_engine(change):
    def prepare(model):
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, x: change(x))

    compare(decoder(), prepare=prepare)


def test_the_engine_passes_through_convolutions_pools_and_compiled_code():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Conv2d(2, 4, 3, padding=1)
            self.second = nn.ConvTranspose2d(4, 2, 2, stride=2)

        def forward(self, x):
            x = F.avg_pool2d(F.max_pool2d(self.first(x), 2), 2)
            return self.second(F.interpolate(x, scale_factor=2, mode="bilinear"))

    torch.manual_seed(0)
    task = Task(Net(), {"x": torch.randn(3, 2, 8, 8), "target": torch.randn(3, 2, 8, 8)})

    def body(run, batch):
        loss = task.loss(run, batch)
        loss.backward(retain_graph=True)
        loss.backward()
        return loss

    compare(task, body=body)
    compare(task, compiled, body=body)


def test_a_gradient_penalty_and_two_pending_losses():
    task = blocks()

    def penalised(run, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        loss = slope.square().mean()
        loss.backward()
        return loss

    def two_losses(run, batch):
        first, second = task.loss(run, batch), run(batch["target"]).square().mean()
        first.backward()
        second.backward()
        return first + second

    compare(task, body=penalised)
    compare(task, body=two_losses)


@either_way
def test_a_parameter_that_the_loss_does_not_reach_gets_no_gradient(layout):
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(3, 1), nn.Linear(3, 1)

        def forward(self, x):
            return self.used(x * self.used.weight.detach()), self.unused(x)

    torch.manual_seed(0)

    def body(run, batch):
        loss = run(batch["x"])[0].square().mean()
        loss.backward()
        return loss

    run = compare(Task(TwoHeads(), {"x": torch.randn(4, 3)}), layout, body=body)
    assert sorted(run.gradients) == ["used.bias", "used.weight"]


def test_derivatives_at_padding_ties_and_rows_that_see_nothing():
    def gradients(device):
        table = torch.arange(12.0).view(4, 3).to(device).requires_grad_()
        x = torch.tensor([[0.0, 2, 2], [1, 1, -1]], device=device, requires_grad=True)
        q = torch.linspace(-1, 1, 12).view(1, 1, 3, 4).to(device).requires_grad_()
        mask = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 1, 1]], device=device).bool()
        terms = [F.embedding(torch.tensor([1, 2, 1], device=device), table, padding_idx=1)]
        terms += [x.relu(), 2 * x.max(1).values, 3 * x.amax(1), (x * 0).norm()]
        terms += [F.scaled_dot_product_attention(q, q, q, mask), F.softplus(x * 100)]
        sum(term.sum() for term in terms).backward()
        return [leaf.grad.cpu() for leaf in (table, x, q)]

    torch.testing.assert_close(gradients(DEVICE), gradients("cpu"))


def test_clamp_has_no_gradient_at_its_bounds():
    # Not compared with the CPU, whose choice depends on PyTorch's version.
    x = torch.tensor([0.0, 1, 2], device=DEVICE, requires_grad=True)
    x.clamp(0, 2).sum().backward()
    assert x.grad.tolist() == [0, 1, 0]


@either_way
def test_dropout_differs_by_step_and_repeats_by_seed(layout):
    task = decoder("gpt2", attn_pdrop=0.3, resid_pdrop=0.3)

    def prepare(model):
        torch.manual_seed(1)
        return layout and layout(model)

    still = functools.partial(torch.optim.SGD, lr=0.0)
    first, second = (train(task, DEVICE, prepare, optimizer=still, steps=4) for _ in range(2))
    assert len(set(first.losses)) == 4 and first.losses == second.losses
    assert first.counts[-1]["UncachedCompile"] == 0


@either_way
def test_autocast_runs_products_in_bf16(layout):
    task = decoder()

    def body(run, batch):
        with torch.autocast(batch["labels"].device.type, torch.bfloat16):
            outputs = run(**batch)
        assert (outputs.logits.dtype, outputs.loss.dtype) == (torch.bfloat16, torch.float32)
        outputs.loss.backward()
        return outputs.loss

    compare(task, layout, body=body, tolerance=1e-2, optimizer=OPTIMIZERS["sgd"])
    assert "dtype:BF16" in programs()


@either_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_saves_memory(layout, reentrant):
    task = decoder(num_hidden_layers=6, rows=8, tokens=64, use_cache=False)
    train(task, DEVICE, steps=1)
    plain = meshloom.plan().to_dict()["peak_bytes_per_device"]

    def prepare(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    compare(task, layout, prepare=prepare, steps=2)
    assert meshloom.plan().to_dict()["peak_bytes_per_device"] < 0.6 * plain


def test_compiled_code_with_graph_breaks_branches_and_changing_shapes():
    task = blocks()

    def prepare(model):
        model.layers[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
        model.layers[2].register_forward_hook(lambda _, __, x: x * 2 if x.sum() > 0 else x)

    rows = iter([6, 4, 5] * 2)

    def body(run, batch):
        count = next(rows)
        loss = task.loss(run, {name: tensor[:count] for name, tensor in batch.items()})
        loss.backward()
        return loss

    compare(task, compiled, prepare=prepare, body=body)


def test_a_recompilation_names_the_line_and_the_number_that_changed(caplog):
    task = blocks(count=1)
    factors = iter([1.5, 2.5, 3.5, 4.5])

    def body(run, batch):
        loss = (run(batch["x"]) * next(factors)).sum()
        loss.backward()
        return loss

    with caplog.at_level(logging.WARNING, "meshloom"):
        train(task, DEVICE, body=body, steps=4)
    assert f"the number 3.5 at {__file__}:" in caplog.messages[-1]
    assert caplog.messages[-1].endswith("is now 4.5")


def test_a_step_that_is_refused_leaves_the_weights_as_they_were():
    task = blocks()
    run = train(task, DEVICE, steps=1)
    before = on_cpu(run.model.state_dict())
    meshloom.configure(memory_limit=100)
    task.loss(run.model, {name: x.to(DEVICE) for name, x in task.batch.items()}).backward()
    run.optimizer.step()
    with pytest.raises(meshloom.Error, match="limit"):
        meshloom.sync()
    torch.testing.assert_close(on_cpu(run.model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("source", [lambda w: w, lambda w: 3 * w], ids=["leaf", "activation"])
def test_a_view_that_was_taken_under_no_grad_passes_no_gradient(source):
    weight = torch.ones(2, 2, device=DEVICE, requires_grad=True)
    base = source(weight)
    with torch.no_grad():
        view = base[:1]
    (weight.sum() + view.t().square().sum() + view.exp().sum()).backward()
    assert weight.grad.tolist() == [[1, 1], [1, 1]]


def test_each_element_of_an_expanded_leaf_has_its_own_gradient():
    leaf = torch.ones(1, device=DEVICE).expand(3).requires_grad_()
    (leaf * torch.arange(3, device=DEVICE)).sum().backward()
    assert leaf.grad.tolist() == [0, 1, 2]


def test_a_gradient_scaler_skips_a_bad_step_without_the_host():
    def run(device):
        task = blocks()
        model = task.model.to(device)
        batch = {name: tensor.to(device) for name, tensor in task.batch.items()}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler(device, growth_interval=2)
        scales = []
        for factor in [1, torch.inf, 1, 1, 1]:
            loss = task.loss(model, batch) * torch.tensor(float(factor), device=device)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return scales, on_cpu(model.state_dict())

    meshloom.configure(host_fallback="error")
    torch.testing.assert_close(run(DEVICE), run("cpu"))


def test_forward_mode_passes_through_fused_ops():
    def tangent(device):
        x = torch.arange(6.0, device=device).view(2, 3)
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(F.rms_norm(forward_ad.make_dual(x, x.cos()), [3])).tangent

    torch.testing.assert_close(tangent(DEVICE).cpu(), tangent("cpu"))


def test_gradients_for_each_example_by_torch_func():
    def gradients(device):
        task = blocks(count=1)
        model = task.model.to(device)

        labels = torch.arange(3, device=device)

        def loss(parameters, x):
            return F.cross_entropy(torch.func.functional_call(model, parameters, x), labels)

        each = torch.func.vmap(torch.func.grad(loss), (None, 0))
        return on_cpu(each(dict(model.named_parameters()), task.batch["x"].to(device)))

    torch.testing.assert_close(gradients(DEVICE), gradients("cpu"))


@pytest.mark.parametrize(("option", "total"), [("scale_grad_by_freq", 1), ("sparse", 2)])
def test_an_embeddings_options_reach_its_gradient(option, total):
    weight = torch.arange(3.0, device=DEVICE).view(3, 1).requires_grad_()
    ids = torch.tensor([[0, 2], [1, 2]], device=DEVICE)
    rows = F.embedding(ids, weight, padding_idx=0, **{option: True})
    rows.sum().backward()
    assert rows.flatten().tolist() == [0, 2, 1, 2]
    assert weight.grad.flatten().tolist() == [0, 1, total]


def test_both_uses_count_if_a_weight_is_replaced_between_them():
    def body(run, batch):
        first = run(batch["x"]).square().mean()
        bias = run.layers[0][0].bias
        bias.data = bias.data * 2
        loss = first + run(batch["x"]).square().mean()
        loss.backward()
        return loss

    compare(blocks(), body=body)
