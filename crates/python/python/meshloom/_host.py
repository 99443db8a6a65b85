"""The last resort for an op: PyTorch runs it on the CPU."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import _core, _origin, _private
from ._private import Op
from ._tensors import (
    NAME,
    Flow,
    adopt,
    download,
    flow_into,
    is_ours,
    storage_of,
    tensor_of,
    upload,
    view_of,
)


@dataclass
class Fallbacks:
    count: int = 0
    are_errors: bool = False
    warned_of: set[Op] = field(default_factory=set)


fallbacks = Fallbacks()


def check_arguments(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Raises PyTorch's own error for bad arguments, without computing them."""
    if {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
        return

    def to_meta(x: Tensor) -> Tensor:
        if not is_ours(x):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    args, kwargs = _private.map_tensors(to_meta, (args, kwargs))
    try:
        op(*args, **_on(kwargs, "meta"))
    except NotImplementedError:
        return


def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    line = _origin.user_line()
    news = f"`{op}` has no lowering for these arguments"
    if fallbacks.are_errors:
        raise _core.Error(f"{line}: {news}, and running it on the host is switched off")
    operands = [tensor for tensor in _private.tensors_in((args, kwargs)) if is_ours(tensor)]
    if any(map(_carries_gradient, operands)):
        # PyTorch's engine will need the activations so far, so they are kept.
        _core.sync(f"`{op}` on the host")
        _core.obstruct(f"`{op}` on the host")

    on_host = {id(tensor): download(tensor, f"`{op}` on the host").clone() for tensor in operands}
    host_args, host_kwargs = _private.map_tensors(lambda x: on_host.get(id(x), x), (args, kwargs))
    with _private.without_autograd():
        result = op(*host_args, **_on(host_kwargs, "cpu"))
    fallbacks.count += 1
    if op not in fallbacks.warned_of:
        fallbacks.warned_of.add(op)
        message = f"{news}, so PyTorch runs it on the host"
        warnings.warn_explicit(message, UserWarning, line.file, line.number)

    schema = _private.schema_of(op)
    given = dict(zip(schema.names, args, strict=False)) | kwargs
    written = {}
    for target in _private.tensors_in([given.get(schema.names[at]) for at in schema.targets]):
        new = on_host.get(id(target), target)
        written[id(new)] = target
        if is_ours(target) and target.shape == new.shape:
            _core.write(view_of(target), upload(new))
        elif is_ours(target):
            adopt(target, upload(new))

    def back(tensor: Tensor) -> Tensor:
        return written[id(tensor)] if id(tensor) in written else tensor_of(upload(tensor))

    return _private.map_tensors(back, result)


def _carries_gradient(tensor: Tensor) -> bool:
    flow = flow_into(tensor)
    return storage_of(tensor).is_tracked if flow == Flow.AS_TRACKED else flow != Flow.STOPPED


def _on(kwargs: dict[str, Any], device: str) -> dict[str, Any]:
    is_ours = getattr(kwargs.get("device"), "type", None) == NAME
    return kwargs | {"device": torch.device(device)} if is_ours else kwargs
