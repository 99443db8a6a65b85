"""The rules of `torch.autocast("meshloom")`. A device has none until it brings its own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _origin, _private
from ._private import Op
from ._tensors import NAME, is_ours

# Products run in the low precision.
_LOW = """
    addbmm addmm baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d.input
    conv_transpose3d.input convolution einsum linear matmul mm mv scaled_dot_product_attention
"""
# Norms, softmax and losses run in float32, as on a GPU.
_FULL = """
    binary_cross_entropy_with_logits cosine_similarity cross_entropy_loss group_norm huber_loss
    kl_div l1_loss layer_norm log_softmax.int logsumexp mse_loss nll_loss nll_loss2d rms_norm
    smooth_l1_loss softmax.int
"""


@_private.hidden_from_dynamo
def _cast_and_run(op: Op, is_low: bool, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(NAME) if is_low else torch.float32

    def cast(x: Tensor) -> Tensor:
        is_eligible = is_ours(x) and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype) if is_eligible else x

    with _private.without_autocast():
        if is_low:
            _origin.name_new_parameters(x for x in args if not _private.is_fake(x))
        args, kwargs = _private.map_tensors(cast, (args, kwargs))
        return op(*args, **kwargs)


def kernels() -> dict[Op, Callable[..., Any]]:
    found: dict[Op, Callable[..., Any]] = {}
    for names, is_low in [(_LOW, True), (_FULL, False)]:
        for name in names.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            found[op] = functools.partial(_cast_and_run, op, is_low)
    return found
