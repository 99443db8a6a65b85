"""Ops in terms of others, where PyTorch has no decomposition or one that reads values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _capture, _core, _private
from ._dispatch import DECOMPOSITIONS
from ._private import Op
from ._tensors import Flow, tensor_of, view_of

aten = torch.ops.aten
Indices = Sequence[Tensor | None]


def _decomposes(*ops: Op) -> Callable[[_private.Function], _private.Function]:
    def register(function: _private.Function) -> _private.Function:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return register


def _without_gradient(x: Tensor) -> Tensor:
    return tensor_of(_core.copy(view_of(x, Flow.STOPPED)))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(indices: Indices) -> list[Tensor | None]:
    """Only the host can count a mask. The elements still stay on the device."""
    plain: list[Tensor | None] = []
    for index in indices:
        plain += index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
    return plain


@_decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: Indices) -> Any:
    return aten.index(x, _without_masks(indices)) if any(map(_is_mask, indices)) else NotImplemented


@_decomposes(aten.index_put.default)
def _index_put(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Any:
    if not any(map(_is_mask, indices)):
        return NotImplemented
    mask, *others = indices
    if mask is not None and not others and values.numel() == 1 and not accumulate:
        mask = mask.to(x.device, torch.bool).view(*mask.shape, *[1] * (x.dim() - mask.dim()))
        return torch.where(mask, values.reshape(()).to(x.device, x.dtype), x)
    return aten.index_put(x, _without_masks(indices), values, accumulate)


@_decomposes(aten._index_put_impl_.default)
def _index_put_(x: Tensor, indices: Indices, values: Tensor, accumulate: bool, unsafe: bool) -> Any:
    result = _index_put(x, indices, values, accumulate)
    return result if result is NotImplemented else x.copy_(result)


@_decomposes(aten.embedding.default)
def _embedding(weight: Tensor, ids: Tensor, padding: int, by_count: bool, sparse: bool) -> Any:
    """PyTorch's decomposition ignores the options, which change only the gradient."""
    if not (by_count or sparse):
        return NotImplemented
    rows = aten.embedding(weight, ids, padding)
    if not by_count:
        return rows
    counts = ids.new_zeros(len(weight)).index_add(0, ids.reshape(-1), ids.new_ones(ids.numel()))
    fixed = _without_gradient(rows)
    return fixed + (rows - fixed) / counts[ids].unsqueeze(-1)


@_decomposes(aten.native_batch_norm.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """A form whose gradient reads the batch twice: for its sums, and then for its result."""
    count = x.numel() // max(x.shape[1], 1)
    if not training or count < 2:
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    others = [0, *range(2, x.dim())]
    by_channel = [-1] + [1] * (x.dim() - 2)

    # The mean's gradient flows through `drift`, which is zero and has one element a channel.
    mean = wide.mean(others)
    fixed = _without_gradient(mean)
    drift = mean - fixed
    centred = wide - fixed.view(by_channel)
    variance = (centred * centred).mean(others) - drift * drift
    rstd = (variance + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight.flatten()
    shift = -drift * scale if bias is None else bias.flatten() - drift * scale
    result = centred * scale.view(by_channel) + shift.view(by_channel)

    for running, new in [(running_mean, mean), (running_var, variance * (count / (count - 1)))]:
        if running is not None:
            running.copy_(momentum * new + (1 - momentum) * running)
    return result.to(x.dtype), mean, rstd


@_decomposes(aten.masked_select.default)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1)[mask.reshape(-1)]


@_decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if source.numel() == 0:
        return x.clone()
    places = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1)[places].view(x.shape), x)


def _written_through(view: Callable[..., Tensor], x: Tensor, source: Tensor, *where: Any) -> Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    view(result, *where).copy_(source)
    return result


for _name in ["slice", "select", "diagonal"]:
    _scatter = getattr(aten, f"{_name}_scatter").default
    DECOMPOSITIONS[_scatter] = functools.partial(_written_through, getattr(aten, _name))


@_decomposes(aten.repeat.default)
def _repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    sizes = [1] * (len(repeats) - x.dim()) + list(x.shape)
    pairs = list(zip(repeats, sizes, strict=True))
    spaced = x.reshape([n for size in sizes for n in (1, size)])
    tiled = spaced.expand([n for pair in pairs for n in pair])
    return tiled.reshape([count * size for count, size in pairs])


@_decomposes(aten._safe_softmax.default)
def _safe_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """A row that is all masked gives zeros, and no NaN in its gradient either."""
    is_masked = (x == -torch.inf).all(dim, keepdim=True)
    return x.masked_fill(is_masked, 0).softmax(dim, dtype).masked_fill(is_masked, 0)


@_decomposes(aten.adaptive_max_pool2d.default)
def _adaptive_max_pool(x: Tensor, size: Sequence[int]) -> Any:
    pairs = list(zip(x.shape[-2:], size, strict=True))
    if any(wanted == 0 or given % wanted for given, wanted in pairs):
        return NotImplemented
    return aten.max_pool2d_with_indices(x, [given // wanted for given, wanted in pairs])


@_decomposes(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: Tensor, *, output_size: int | None) -> Any:
    if output_size is None:
        return NotImplemented
    places = torch.arange(output_size, device=repeats.device)
    return (places[:, None] >= repeats.cumsum(0)).sum(1, dtype=repeats.dtype)


@_decomposes(aten.equal.default)
def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@_decomposes(aten.histc.default)
def _histc(x: Tensor, bins: int, low: float, high: float) -> Any:
    if low == high:
        return NotImplemented
    flat = x.reshape(-1)
    places = ((flat - low) * bins / (high - low)).long().clamp(max=bins - 1)
    hits = places[:, None] == torch.arange(bins, device=x.device)
    return (hits & ((flat >= low) & (flat <= high))[:, None]).sum(0).to(x.dtype)


@_decomposes(aten.multinomial.default)
def _multinomial(x: Tensor, count: int, replacement: bool, *, generator: Any) -> Any:
    """The first of exponential clocks that run at these rates is a draw by them."""
    if replacement and count > 1:
        return NotImplemented
    clocks = torch.empty_like(x, dtype=torch.float32).exponential_(generator=generator)
    return (x / clocks).topk(count).indices


@_decomposes(getattr(aten.random_, "from"))
def _random_(x: Tensor, low: int, high: int | None, *, generator: Any) -> Any:
    # Two draws of 24 bits leave no bias to speak of in a range of 32.
    if high is None or high - low > 2**32:
        return NotImplemented
    halves = torch.empty((2, *x.shape), dtype=torch.float32, device=x.device)
    upper, lower = (halves.uniform_(generator=generator) * 2**24).long()
    return x.copy_((upper * 2**24 + lower) % (high - low) + low)


# PyTorch's engine calls these. Each is Meshloom's gradient of the forward op.


@_decomposes(aten.convolution_backward.default)
def _convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_sizes: object, *settings: Any
) -> tuple[Tensor | None, ...]:
    *settings_of_forward, wanted = settings
    bias = gradient.new_zeros(gradient.shape[1])

    def forward(*tensors: Tensor) -> Tensor:
        return aten.convolution(*tensors, *settings_of_forward)

    return tuple(_capture.pull_back(forward, [x, weight, bias], gradient, wanted))


def _pool_backward(forward: Op, gradient: Tensor, x: Tensor, *settings: Any) -> Tensor | None:
    # The backward op of a max-pool also takes the indices.
    arguments = [setting for setting in settings if not isinstance(setting, Tensor)]

    def pooled(x: Tensor) -> Tensor:
        return _private.tensors_in(forward(x, *arguments))[0]

    return _capture.pull_back(pooled, [x], gradient, [True])[0]


def _resize_backward(
    forward: Op, gradient: Tensor, size: Sequence[int], input_size: Sequence[int], *settings: Any
) -> Tensor | None:
    # Resizing is linear, so its gradient does not depend on the input.
    x = gradient.new_zeros(input_size)
    return _capture.pull_back(lambda x: forward(x, size, *settings), [x], gradient, [True])[0]


for _name in ["avg_pool2d", "avg_pool3d", "max_pool2d_with_indices", "max_pool3d_with_indices"]:
    _backward = getattr(aten, f"{_name}_backward").default
    DECOMPOSITIONS[_backward] = functools.partial(_pool_backward, getattr(aten, _name).default)

for _name in [
    "nearest1d",
    "nearest2d",
    "nearest3d",
    "linear1d",
    "bilinear2d",
    "trilinear3d",
    "bicubic2d",
]:
    _backward = getattr(aten, f"upsample_{_name}_backward").default
    _forward = getattr(aten, f"upsample_{_name}").default
    DECOMPOSITIONS[_backward] = functools.partial(_resize_backward, _forward)


@_decomposes(aten._adaptive_avg_pool2d_backward.default)
def _adaptive_pool_backward(gradient: Tensor, x: Tensor) -> Tensor | None:
    return _pool_backward(aten._adaptive_avg_pool2d.default, gradient, x, gradient.shape[-2:])
