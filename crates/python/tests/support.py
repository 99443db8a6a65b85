"""Small models, and a training loop that runs on the CPU and on the device alike."""

import copy
from dataclasses import dataclass

import meshloom
import torch
import transformers
from torch import nn
from torch.nn import functional as F

DEVICE = "meshloom"


class Blocks(nn.Module):
    def __init__(self, width=8, hidden=20, count=4):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, width))
            for _ in range(count)
        )

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return x


@dataclass
class Task:
    model: nn.Module
    batch: dict

    def loss(self, run, batch):
        if "target" in batch:
            return F.mse_loss(run(batch["x"]), batch["target"])
        return run(**batch).loss


def blocks(rows=6, **sizes):
    torch.manual_seed(0)
    model = Blocks(**sizes)
    shape = (rows, 3, model.layers[0][0].in_features)
    return Task(model, {"x": torch.randn(shape), "target": torch.randn(shape)})


def decoder(kind="llama", rows=6, tokens=9, **settings):
    """A model of transformers', on padded rows that count different numbers of labels."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 53, "hidden_size": 16, "intermediate_size": 28, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    sizes |= {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = transformers.AutoConfig.for_model(kind, **sizes | settings)
    mask = torch.arange(tokens) < torch.linspace(tokens, 2, rows)[:, None]
    ids = torch.randint(3, 53, (rows, tokens)) * mask
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}
    return Task(transformers.AutoModelForCausalLM.from_config(config), batch)


def mesh(**axes):
    sizes = tuple(axes.values())
    return meshloom.Mesh(range(torch.Size(sizes).numel()), sizes, tuple(axes))


def by_rows(on, axis="x"):
    def place(tensor):
        return meshloom.mark_sharding(tensor, on, (axis, *[None] * (tensor.dim() - 1)))

    return place


def adamw(parameters):
    # With a smaller epsilon, mere rounding noise in a gradient moves a weight by the whole rate.
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-4)


@dataclass
class Run:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    losses: list
    # The first step's raw gradients, and the metrics' increase in each step.
    gradients: dict
    counts: list


def changed_by(change, model):
    """What `change` returns, or the model if it works in place or is absent."""
    result = change(model) if change else None
    return model if result is None else result


def train(task, device, prepare=None, place=None, optimizer=adamw, body=None, steps=3, raw=False):
    """`prepare` gives what to call in place of the model, and `body` makes a loss's gradients."""
    model = copy.deepcopy(task.model).to(device)
    run = changed_by(prepare, model)
    optimizer = optimizer([p for p in model.parameters() if p.requires_grad])
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    result = Run(model, optimizer, [], {}, [])
    for step in range(steps):
        before = meshloom.metrics()
        batch = {name: tensor.to(device) for name, tensor in task.batch.items()}
        batch = {name: place(tensor) for name, tensor in batch.items()} if place else batch
        if body:
            loss = body(run, batch)
        else:
            loss = task.loss(run, batch)
            loss.backward()
        if raw and step == 0:
            named = model.named_parameters()
            result.gradients = {name: p.grad.clone() for name, p in named if p.grad is not None}
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        result.losses.append(loss.item())
        result.counts.append({k: n - before[k] for k, n in meshloom.metrics().items()})
    return result


def on_cpu(tensors):
    return {name: tensor.detach().cpu() for name, tensor in tensors.items()}


def assert_same(found, expected, tolerance=2e-5):
    torch.testing.assert_close(found.losses, expected.losses, rtol=0, atol=tolerance)
    torch.testing.assert_close(on_cpu(found.gradients), expected.gradients, rtol=0, atol=tolerance)
    states = [on_cpu(run.model.state_dict()) for run in (found, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=5 * tolerance)


def compare(task, layout=None, place=None, prepare=None, tolerance=2e-5, raw=True, **settings):
    """Trains on both devices. `prepare` is for both, and `layout` only for Meshloom's."""

    def lay_out(model):
        return changed_by(layout, changed_by(prepare, model))

    found = train(task, DEVICE, lay_out, place, raw=raw, **settings)
    assert_same(found, train(task, "cpu", prepare, raw=raw, **settings), tolerance)
    assert not any(count["HostFallbacks"] for count in found.counts)
    return found


def compiled(model):
    return torch.compile(model, backend="meshloom")


def launches(count):
    return count["ExecuteTime"] + count["ExecuteReplicatedTime"]
