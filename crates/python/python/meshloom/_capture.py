"""Turns a function of tensors into one op, by running it once on stand-ins."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from . import _core
from ._dispatch import record
from ._tensors import Flow, tensor_of, view_of


@contextlib.contextmanager
def capturing(inputs: Sequence[_core.View]) -> Iterator[list[Tensor]]:
    """Gives the stand-ins. Unless the body calls `end_capture`, nothing of it remains."""
    stand_ins = [tensor_of(view) for view in _core.begin_capture(inputs)]
    try:
        yield stand_ins
    finally:
        _core.abandon_capture()


def pull_back(
    function: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    gradient: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Within a decomposition, the gradients of the `wanted` inputs, given that of the result."""
    if not any(wanted):
        return [None] * len(inputs)
    views = [view_of(tensor) for tensor in inputs]
    with capturing(views) as stand_ins:
        operator = _core.end_capture([view_of(function(*stand_ins))])
    _, pullback = record(operator, [views])
    found = pullback([view_of(gradient, Flow.STOPPED)], wanted)
    return [None if view is None else tensor_of(view) for view in found]
