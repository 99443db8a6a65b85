"""PyTorch's own samples of each op, against the CPU: values and gradients in float32."""

import gc
import pathlib
import warnings

import meshloom
import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

SAMPLES = 6
LEAST_WITHOUT_HOST = 400

OPS = {op.full_name: op for op in op_db if torch.float32 in op.supported_dtypes("cpu")}

# Garbage is collected before each program with gradients is compiled. There are thousands of those
# here, so the collector is spared the many objects that describe the ops.
gc.freeze()


def read_expectations():
    """For each listed op, its section's heading."""
    sections = {}
    for line in (pathlib.Path(__file__).parent / "opinfo_expected.txt").read_text().splitlines():
        if line.startswith(("host:", "random:", "fails:")):
            heading = line
        elif line.startswith(" "):
            sections |= dict.fromkeys(line.split(), heading)
    return sections


EXPECTED = read_expectations()


def spread(samples):
    """Some from the whole range, since the later ones have the rarer options."""
    step = max(1, len(samples) // SAMPLES)
    return samples[::-step][:SAMPLES]


def outcome(op, sample, device):
    """The op's results, and the gradients of a weighted sum of them."""

    def moved(tensor):
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    # PyTorch wants the sections of a split on the CPU.
    stays = op.name == "tensor_split"
    first = tree_map_only(torch.Tensor, moved, sample.input)
    args = sample.args if stays else tree_map_only(torch.Tensor, moved, sample.args)
    kwargs = tree_map_only(torch.Tensor, moved, sample.kwargs)
    if kwargs.get("device") is not None:
        kwargs["device"] = device
    leaves = [x for x in tree_leaves((first, args, kwargs)) if getattr(x, "requires_grad", False)]
    results = tree_leaves(op(first, *args, **kwargs))

    terms = []
    for result in results:
        if getattr(result, "requires_grad", False):
            weights = torch.linspace(0.5, 1.5, result.numel()).view(result.shape)
            result = result.abs() if result.is_complex() else result
            terms.append((result * weights.to(result.device)).sum())
    if terms:
        sum(terms).backward()
    gradients = [torch.zeros(x.shape) if x.grad is None else x.grad for x in leaves]
    meshloom.sync()
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), [results, gradients])


def check(op, is_random=False):
    """Gives whether the host ran any op."""
    before = meshloom.metrics()["HostFallbacks"]
    torch.manual_seed(0)
    wants_gradient = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
    samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=wants_gradient))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for sample in spread(samples):
            expected = outcome(op, sample, "cpu")
            found = outcome(op, sample, "meshloom")
            if is_random:
                found, expected = tree_map_only(torch.Tensor, torch.zeros_like, (found, expected))
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    return meshloom.metrics()["HostFallbacks"] > before


@pytest.mark.parametrize("name", OPS)
def test_op(name):
    heading = EXPECTED.get(name, "")
    if heading.startswith("random:"):
        check(OPS[name], is_random=True)
        return
    if not heading.startswith("fails:"):
        assert check(OPS[name]) == heading.startswith("host:"), "the list is wrong about the host"
        return
    try:
        check(OPS[name])
    except Exception:
        pytest.xfail(heading)
    pytest.fail("it passes now; take it off the list")


def test_most_ops_need_no_host():
    assert len(OPS.keys() - EXPECTED.keys()) >= LEAST_WITHOUT_HOST
    assert not EXPECTED.keys() - OPS.keys()
