"""The ops of stock optimizers, which take all parameters at once."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _core, _host, _private
from ._dispatch import DECOMPOSITIONS, KERNELS, dispatcher_of, record, store
from ._private import Op
from ._sharding import lay_out_state
from ._tensors import tensor_of, to_argument, view_of

aten = torch.ops.aten

# For each `_foreach` op, what the lowering for one tensor calls its arguments.
_ARGUMENTS = {
    **dict.fromkeys(["abs", "neg", "reciprocal", "rsqrt", "sign", "sqrt", "zero"], ("self",)),
    **dict.fromkeys(["div", "maximum", "minimum", "mul"], ("self", "other")),
    **dict.fromkeys(["add", "sub"], ("self", "other", "alpha")),
    **dict.fromkeys(["addcdiv", "addcmul"], ("self", "tensor1", "tensor2", "value")),
    "lerp": ("self", "end", "weight"),
    "norm": ("self", "ord", "dtype"),
}

_ADAM_TENSORS = ["param", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "step"]
_ADAM_SETTINGS = ["lr", "share1", "share2", "weight_decay", "eps", "maximize", "decoupled"]


def _foreach(op: Op, operator: _core.Operator, /, *args: Any, **kwargs: Any) -> Any:
    """One call from PyTorch, and no tensor of PyTorch's for what is written in place."""
    values = dispatcher_of(op).bind(args, kwargs)
    arguments = [to_argument(value) for value in values]
    results = []
    for index, target in enumerate(values[0]):
        of_this = [value[index] if isinstance(value, list) else value for value in arguments]
        (result,), _ = record(operator, of_this)
        if _private.schema_of(op).targets:
            store(target, result)
        else:
            results.append(tensor_of(result))
    return results or None


def _fused_adam(
    op: Op, operator: _core.Operator, /, *lists: Sequence[Tensor], **given: Any
) -> None:
    if given.get("grad_scale") is not None or given.get("found_inf") is not None:
        return _host.run(op, lists, given)
    settings = [given["lr"], 1 - given["beta1"], 1 - given["beta2"], given["weight_decay"]]
    settings += [given["eps"], given["maximize"], _private.schema_of(op).name == "_fused_adamw_"]
    for index in range(len(lists[0])):
        tensors = [column[index] if column else None for column in lists]
        results, _ = record(operator, [to_argument(value) for value in tensors + settings])
        param, _, exp_avg, exp_avg_sq, max_exp_avg_sq, _ = tensors
        for target, result in zip(
            [param, exp_avg, exp_avg_sq, max_exp_avg_sq], results, strict=True
        ):
            if target is not None:
                _core.write(view_of(target), result)
    return None


def _unscale(gradients: Sequence[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """For `GradScaler`. On the host, it would gather every gradient."""
    for gradient in gradients:
        found_inf.masked_fill_(~gradient.isfinite().all(), 1)
        gradient.mul_(inverse_scale.reshape(()))


def _update_scale(
    scale: Tensor, streak: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    has_failed = found_inf.reshape(()) != 0
    is_due = streak + 1 == interval
    grown = scale * growth
    kept = torch.where(is_due.reshape(()) & grown.isfinite(), grown, scale)
    streak.copy_(torch.where(has_failed | is_due, 0, streak + 1))
    return scale.copy_(torch.where(has_failed, scale * backoff, kept))


def _load_state_dict(
    original: Callable[..., None], optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any
) -> None:
    """Loaded state is not made like its parameter, and would be whole on every device."""
    original(optimizer, *args, **kwargs)
    lay_out_state(optimizer)


def install() -> None:
    _private.wrap(torch.optim.Optimizer, "load_state_dict", _load_state_dict)
    DECOMPOSITIONS[aten._amp_foreach_non_finite_check_and_unscale_.default] = _unscale
    DECOMPOSITIONS[aten._amp_update_scale_.default] = _update_scale
    for name, arguments in _ARGUMENTS.items():
        operator = _core.Operator.find("linalg_vector_norm" if name == "norm" else name, arguments)
        assert operator
        # An `addc` op has its scalars in a tensor in the overload of that name.
        overloads = {"default", "Scalar", "List", "ScalarList"}
        overloads |= set() if name.startswith("addc") else {"Tensor"}
        for packet_name in [f"_foreach_{name}", f"_foreach_{name}_"]:
            packet = getattr(aten, packet_name, None)
            for overload in overloads & set(packet.overloads() if packet else []):
                op = getattr(packet, overload)
                KERNELS[op] = functools.partial(_foreach, op, operator)

    adam = _core.Operator.find("adam_step", _ADAM_TENSORS + _ADAM_SETTINGS)
    assert adam
    for packet in [aten._fused_adam_, aten._fused_adamw_]:
        for op in [packet.default, packet.tensor_lr]:
            KERNELS[op] = functools.partial(_fused_adam, op, adam)
