"""Views, writes in place, transfers, randomness, and ops without a lowering."""

import copy
import io
import logging
import random

import meshloom
import pytest
import torch
from support import DEVICE, mesh
from torch import nn


def random_view(x, rng):
    for _ in range(rng.randrange(1, 5)):
        dim = rng.randrange(x.dim())
        size = x.shape[dim]
        kind = rng.choice(["slice", "slice", "transpose", "split", "merge", "select", "diagonal"])
        if kind == "slice":
            start = rng.randrange(size)
            index = slice(start, rng.randrange(start, size) + 1, rng.choice([1, 1, 2, 3]))
            x = x[(slice(None),) * dim + (index,)]
        elif kind == "transpose":
            x = x.transpose(dim, rng.randrange(x.dim()))
        elif kind == "split":
            x = x.unflatten(dim, (rng.choice([n for n in range(1, size + 1) if size % n == 0]), -1))
        elif kind == "merge" and x.is_contiguous():
            x = x.flatten(dim)
        elif kind == "select" and x.dim() > 1:
            x = x.select(dim, rng.randrange(size))
        elif kind == "diagonal" and x.dim() > 2:
            x = x.diagonal(0, dim, (dim + 1) % x.dim())
    return x


@pytest.mark.parametrize("seed", range(0, 200, 25))
def test_random_views_read_write_and_differentiate_as_on_the_cpu(seed):
    def run(device, seed):
        rng = random.Random(seed)
        weight = torch.arange(360.0).view(4, 6, 15).div(100).to(device).requires_grad_()
        if device == DEVICE:
            meshloom.mark_sharding(weight, mesh(x=3, y=2), ("x", None, "y"))
        x = weight.permute(rng.sample(range(3), 3)) * 2
        kept = random_view(x, rng)
        written = random_view(x, rng)
        written.mul_(written.detach() + 1)
        (x.square().mean() + kept.sum()).backward()
        return [tensor.detach().clone().cpu() for tensor in (x, kept, weight.grad)]

    for case in range(seed, seed + 25):
        torch.testing.assert_close(run(DEVICE, case), run("cpu", case))


def test_a_view_that_overlaps_itself_is_read_by_address():
    x = torch.arange(12.0).view(2, 6)
    windows = x.to(DEVICE).unfold(1, 3, 2) + 0
    assert torch.equal(windows.cpu(), x.unfold(1, 3, 2))


def test_a_write_shows_in_every_view_and_not_in_copies():
    x = torch.zeros(2, 3, device=DEVICE)
    row, before = x[1], x.clone()
    x += 1
    row[2] = 5
    assert x.tolist() == [[1, 1, 1], [1, 1, 5]]
    assert row.tolist() == [1, 1, 5]
    assert before.sum().item() == 0


@pytest.mark.parametrize("kind", [torch.Tensor, nn.Parameter])
def test_changing_the_host_tensor_after_a_transfer_changes_nothing(kind):
    host = kind(torch.ones(4))
    moved = host.to(DEVICE)
    host.data.zero_()
    assert moved.tolist() == [1, 1, 1, 1]


def test_types_are_promoted_as_in_pytorch():
    kinds = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16]
    vectors = [torch.tensor([1, 0, 3]).to(kind) for kind in [*kinds, torch.float64]]
    for left in vectors:
        for right in [*vectors, *(vector[2] for vector in vectors), 2, 2.5, True]:
            moved = right.to(DEVICE) if isinstance(right, torch.Tensor) else right
            torch.testing.assert_close((left.to(DEVICE) * moved).cpu(), left * right)


def test_integers_keep_all_64_bits():
    x = torch.tensor([2**40 + 1, -(2**62)])
    on_device = x.to(DEVICE)
    assert (on_device // 3 + torch.arange(2, device=DEVICE) * 2**33).tolist() == (
        x // 3 + torch.arange(2) * 2**33
    ).tolist()


def test_tensors_print_copy_and_pickle():
    x = torch.arange(3.0, device=DEVICE)
    before = meshloom.metrics()["HostFallbacks"]
    assert repr(x) == "tensor([0., 1., 2.], device='meshloom:0')"
    twin = copy.deepcopy(x)
    x += 1
    file = io.BytesIO()
    torch.save({"x": x}, file)
    file.seek(0)
    loaded = torch.load(file)["x"]
    assert (twin.tolist(), loaded.tolist(), loaded.device) == ([0, 1, 2], [1, 2, 3], x.device)
    assert meshloom.metrics()["HostFallbacks"] == before


def test_random_numbers_follow_the_seed_and_have_the_right_moments():
    def draw():
        ones = torch.ones(200, 100, device=DEVICE)
        draws = [torch.randn_like(ones), torch.rand_like(ones), nn.functional.dropout(ones, 0.25)]
        draws += [torch.empty_like(ones).exponential_(2), torch.randint_like(ones, 3, 8)]
        draws += [torch.multinomial(torch.tensor([[1.0, 3]], device=DEVICE).expand(9000, 2), 1)]
        return [x.float().cpu() for x in draws]

    meshloom.configure(host_fallback="error")
    torch.manual_seed(3)
    first, second = draw(), draw()
    torch.manual_seed(3)
    torch.testing.assert_close(draw(), first, rtol=0, atol=0)
    assert not any(map(torch.equal, first, second))
    moments = [[x.mean().item(), x.var().item()] for x in first]
    expected = [[0, 1], [0.5, 1 / 12], [1, 1 / 3], [0.5, 0.25], [5, 2], [0.75, 3 / 16]]
    torch.testing.assert_close(torch.tensor(moments), torch.tensor(expected), rtol=0, atol=0.04)


def test_an_op_without_a_lowering_runs_on_the_host_and_warns_once_with_its_line(monkeypatch):
    # An earlier test may have had this op's one warning.
    monkeypatch.setattr(meshloom._host.fallbacks, "warned_of", set())
    matrix = torch.tensor([[4.0, 1], [1, 3]])
    x = matrix.to(DEVICE).requires_grad_()
    before = meshloom.metrics()["HostFallbacks"]
    with pytest.warns(UserWarning, match="linalg_matrix_exp") as caught:
        results = [torch.matrix_exp(x * 0.1) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert meshloom.metrics()["HostFallbacks"] == before + 2

    results[1].sum().backward()
    torch.matrix_exp(matrix.requires_grad_() * 0.1).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), matrix.grad)

    meshloom.configure(host_fallback="error")
    with pytest.raises(meshloom.Error, match=r"test_tensors.py:\d+: `aten.linalg_matrix_exp"):
        torch.matrix_exp(x)


def test_mistakes_raise_pytorchs_errors_and_leave_the_device_usable():
    x = torch.ones(2, 3, device=DEVICE)
    with pytest.raises(RuntimeError, match="same reduction dim"):
        x @ x
    with pytest.raises(meshloom.Error, match="on meshloom and on cpu"):
        x + torch.ones(3)
    with pytest.raises(meshloom.Error, match="can't be cast"):
        x.long().add_(x)
    with pytest.raises(meshloom.Error, match=r"no element type `torch\.complex64`"):
        torch.ones(2, dtype=torch.complex64).to(DEVICE)
    assert x.sum().item() == 6


def test_a_read_says_its_line_and_cause(caplog):
    with caplog.at_level(logging.INFO, "meshloom"):
        assert (torch.ones(7, device=DEVICE) * 3).sum().item() == 21
    assert f"{__file__}:" in caplog.messages[0] and "reading a number" in caplog.messages[0]


@pytest.mark.parametrize("size", [4, 2**19])
def test_a_weight_does_not_follow_a_loaded_tensor_or_an_array_that_it_was_copied_from(
    size, tmp_path
):
    torch.save(torch.ones(size), tmp_path / "ones.pt")
    loaded, array = torch.load(tmp_path / "ones.pt"), torch.ones(size).numpy()
    weights = [torch.nn.Parameter(torch.empty(size, device=DEVICE)) for _ in range(2)]
    with torch.no_grad():
        weights[0].copy_(loaded)
        weights[1].copy_(torch.from_numpy(array))
    loaded.zero_()
    array[:] = 0
    assert [weight.sum().item() for weight in weights] == [size, size]
