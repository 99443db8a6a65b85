"""`torch.utils.checkpoint` as the compiler's recomputation.

PyTorch's own way is to run the function again, which the compiler would merge with the first run.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import _core, _origin, _private
from ._tensors import is_ours


@contextlib.contextmanager
def recomputed() -> Iterator[None]:
    start = _core.Moment()
    yield
    if torch.is_grad_enabled() and _core.is_started():
        _origin.begin_op()
        _core.recompute_since(start)


def _is_for_us(arguments: object) -> bool:
    return any(is_ours(x) and not _private.is_fake(x) for x in _private.tensors_in(arguments))


def _around_function(original: Callable[..., Iterator[None]], *args: Any, **kwargs: Any) -> Any:
    """The function runs between this generator's two halves."""
    if not _is_for_us((args, kwargs)):
        yield from original(*args, **kwargs)
        return
    with recomputed():
        yield


def _reentrant(original: Callable[..., Any], function: Any, keeps_rng: bool, *args: Any) -> Any:
    if not _is_for_us(args):
        return original(function, keeps_rng, *args)
    with recomputed():
        return function(*args)


def install() -> None:
    _private.wrap_checkpoint(_around_function, _reentrant)
