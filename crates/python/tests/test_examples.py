"""The examples at a small size, and published models, against eager PyTorch."""

import copy
import functools

import meshloom
import pytest
import resnet
import stacked_linear
import t5
import torch
import transformers
from support import DEVICE, Task, by_rows, mesh, train


@pytest.fixture(autouse=True)
def without_the_host():
    torch.manual_seed(0)
    meshloom.configure(host_fallback="error")


@pytest.mark.parametrize("split", resnet.SPECS)
def test_resnet(split):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 24], depths=[1, 2])
    config.num_labels = 10
    model = transformers.ResNetForImageClassification(config)
    expected = resnet.train(copy.deepcopy(model), None, batch=6, side=36, steps=3)
    assert resnet.train(model, split, batch=6, side=36, steps=3) == pytest.approx(
        expected, abs=1e-4
    )
    wanted = {"batch": "((x,y),_,_,_)", "spatial": "(_,_,x,y)"}[split]
    assert wanted in meshloom.plan().to_dict()["shardings"].values()


def test_stacked_linear():
    model = stacked_linear.StackedLinear(16)
    expected = stacked_linear.train(copy.deepcopy(model), width=16, steps=3)
    found = stacked_linear.train(stacked_linear.distribute(model), width=16, steps=3)
    assert found == pytest.approx(expected, abs=1e-5)
    assert meshloom.plan().to_dict()["pipeline"]["cuts"] == ["layers.4"]
    shards = meshloom.local_shards(model.layers[7].fc1.weight)
    assert [shard.shape for shard in shards] == [(2, 16)] * 32


def pretrained(kind, name):
    """Without dropout, whose masks differ between the devices."""
    try:
        return kind.from_pretrained(name).eval()
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def test_t5():
    model = pretrained(transformers.AutoModelForSeq2SeqLM, t5.NAME)
    data = t5.examples(list(range(5, 5000, 333))[:15])
    expected = t5.train(copy.deepcopy(model), data, rows=5)
    assert t5.train(t5.distribute(model), data, rows=5) == pytest.approx(expected, abs=2e-3)


def tokens():
    ids = torch.randint(1000, 20_000, (4, 16))
    mask = torch.arange(16) < torch.tensor([[16], [5], [11], [16]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def images():
    return {"pixel_values": torch.randn(2, 3, 224, 224), "labels": torch.tensor([3, 777])}


@pytest.mark.parametrize(
    ("kind", "name", "batch"),
    [
        (transformers.AutoModelForCausalLM, "openai-community/gpt2", tokens),
        (transformers.AutoModelForMaskedLM, "google-bert/bert-base-uncased", tokens),
        (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", tokens),
        (transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", images),
    ],
    ids=["gpt2", "bert", "t5", "vit"],
)
def test_published_models_give_eagers_losses(kind, name, batch):
    task = Task(pretrained(kind, name), batch())
    on = mesh(x=2, y=2)

    def layout(model):
        for weight in model.parameters():
            if weight.dim() == 2:
                meshloom.mark_sharding(weight, on, ("y", "x"))

    optimizer = functools.partial(torch.optim.AdamW, lr=1e-4, eps=1e-5)
    expected = train(task, "cpu", optimizer=optimizer).losses
    found = train(task, DEVICE, layout, by_rows(on), optimizer).losses
    print(name, found, expected)
    assert found == pytest.approx(expected, rel=2e-4)
    assert expected[2] < 0.99 * expected[0]
