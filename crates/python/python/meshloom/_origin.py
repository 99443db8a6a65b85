"""Where an op comes from: the user's line, and the module that a parameter belongs to."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import _core, _private
from ._tensors import is_ours, storage_of, thread

_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
    "<eval_with_key>",
)


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class _Thread(threading.local):
    # While a compiled graph runs, the line that its current node came from.
    compiled_line: Line | None = None


_thread = _Thread()


def user_line() -> Line:
    """The innermost line that is neither PyTorch's nor this package's."""
    if _thread.compiled_line:
        return _thread.compiled_line
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_LIBRARIES) and frame.f_back:
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def begin_op() -> None:
    if not thread.decomposing:
        _core.begin_op(*user_line())


def line_of_trace(trace: str | None) -> Line | None:
    """The same for a stack that Dynamo has printed."""
    for file, number in reversed(re.findall(r'File "(.*)", line (\d+)', trace or "")):
        if not file.startswith(_LIBRARIES):
            return Line(file, int(number))
    return None


@contextlib.contextmanager
def at_line(line: Line | None) -> Iterator[None]:
    outer = _thread.compiled_line
    _thread.compiled_line = line or outer
    try:
        yield
    finally:
        _thread.compiled_line = outer


def name_parameters(model: nn.Module) -> None:
    for name, parameter in _private.uncompiled(model).named_parameters():
        # `functional_call` puts other tensors in their places, some with no storage.
        if isinstance(parameter, nn.Parameter) and is_ours(parameter):
            storage_of(parameter).rename(name)


def name_new_parameters(tensors: Iterable[object]) -> None:
    """At a parameter's first use, its model is the outermost module that is running."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            continue
        parameter = _private.base_of(tensor)
        if isinstance(parameter, nn.Parameter) and is_ours(parameter):
            storage = storage_of(parameter)
            if storage.name is None and (model := _outermost_module()) is not None:
                name_parameters(model)
            if storage.name is None:
                storage.rename("parameter")


def _outermost_module() -> nn.Module | None:
    model = None
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            model = owner if isinstance(owner, nn.Module) else model
        frame = frame.f_back
    return model
