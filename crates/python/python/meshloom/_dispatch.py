"""The kernel of every op that reaches the device.

It tries the op's lowering in Rust, then a decomposition into other ops, and at last the host.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _core, _host, _origin, _private, _random
from ._private import Op
from ._tensors import (
    NAME,
    Flow,
    adopt,
    dtype_name,
    flow_into,
    is_ours,
    storage_of,
    tensor_of,
    thread,
    to_argument,
    view_of,
)

# Kernels that work on views and storages themselves, in place of all that follows.
KERNELS: dict[Op, Callable[..., Any]] = {}
# Decompositions that come before PyTorch's own. One may give `NotImplemented`.
DECOMPOSITIONS: dict[Op, Callable[..., Any]] = {}

# The ops whose lowering has another name than their own without a trailing underscore.
_LOWERING_NAMES = {
    "normal_": "normal_functional",
    "__lshift__": "bitwise_left_shift",
    "__ilshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
    "__irshift__": "bitwise_right_shift",
}


@_private.hidden_from_dynamo
def kernel(op: Op, /, *args: Any, **kwargs: Any) -> Any:
    _origin.begin_op()
    if op in KERNELS:
        return KERNELS[op](*args, **kwargs)
    return dispatcher_of(op)(args, kwargs)


def record(
    operator: _core.Operator, arguments: Sequence[object], seed: int = 0
) -> tuple[list[_core.View], _core.Pullback]:
    return operator.record(arguments, dtype_name(torch.get_default_dtype()), seed)


def store(target: Tensor, result: _core.View, may_resize: bool = False) -> None:
    """Writes an op's result to its `self` or `out`."""
    if not torch.can_cast(getattr(torch, result.dtype), target.dtype):
        problem = f"the result type {result.dtype} can't be cast to the output type {target.dtype}"
        raise _core.Error(problem)
    if list(target.shape) != result.shape:
        if not may_resize:
            raise _core.Error(f"a result of shape {result.shape} does not fit {list(target.shape)}")
        with _private.without_autograd():
            adopt(target, view_of(target.new_empty(result.shape)))
    _core.write(view_of(target), result)


class Dispatcher:
    """How one op is run."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.schema = schema = _private.schema_of(op)
        name = _LOWERING_NAMES.get(schema.name, schema.name.removesuffix("_"))
        self.operator = _core.Operator.find(name, schema.names) if schema.is_aten else None
        self.is_random = torch.Tag.nondeterministic_seeded in op.tags

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self.bind(args, kwargs)
        if kwargs.get("device") is not None and kwargs["device"].type != NAME:
            # `zeros_like(x, device="cpu")` and the like, which take only the type of `x`.
            return self.decompose(values, _private.decompositions_of(self.op))
        if self.operator:
            try:
                return self.finish(values, self.lower(values)[0])
            except _core.NotLowered:
                pass
        if self.op not in thread.decomposing:
            result = self.decompose(values, self.decompositions())
            if result is not NotImplemented:
                return result
        if self.operator:
            _host.check_arguments(self.op, args, kwargs)
        return _host.run(self.op, args, kwargs)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """A value for each argument of the schema."""
        rest = zip(self.schema.names[len(args) :], self.schema.defaults[len(args) :], strict=True)
        return [*args, *(kwargs.get(name, default) for name, default in rest)]

    def lower(self, values: list[Any]) -> tuple[list[_core.View], _core.Pullback]:
        assert self.operator
        if self.operator.is_layer:
            _origin.name_new_parameters(values)
        seed = 0
        if self.is_random:
            generators = (value for value in values if isinstance(value, torch.Generator))
            seed = _random.next_seed(next(generators, None))
        arguments = []
        for place, (name, value) in enumerate(zip(self.schema.names, values, strict=True)):
            is_out = place in self.schema.targets and place in self.schema.keyword_only
            # As on a GPU, indices may be on the CPU.
            arguments.append(None if is_out else to_argument(value, name == "indices"))
        return record(self.operator, arguments, seed)

    def finish(self, values: list[Any], results: list[_core.View]) -> Any:
        """What the op returns: new tensors, or those that it has written."""
        if not self.schema.targets:
            tensors = [tensor_of(result) for result in results]
        else:
            tensors = [values[place] for place in self.schema.targets]
            for place, result in zip(self.schema.targets, results, strict=True):
                store(values[place], result, may_resize=place in self.schema.keyword_only)
            # An op may write more tensors than it returns.
            tensors = tensors[: self.schema.result_count]
            if not tensors:
                return None
        return tensors[0] if len(tensors) == 1 else tuple(tensors)

    def decompositions(self) -> Iterator[Callable[..., Any]]:
        if self.op in DECOMPOSITIONS:
            yield DECOMPOSITIONS[self.op]
        if self.functional:
            yield self.through_functional
        yield from _private.decompositions_of(self.op)

    @functools.cached_property
    def functional(self) -> Op | None:
        """For an op that writes its result, the overload that returns it."""
        schema = self.schema
        is_simple = all(schema.types[place] == "Tensor" for place in schema.targets)
        if not (schema.is_aten and schema.targets and is_simple):
            return None
        outs = set(schema.targets) & set(schema.keyword_only)
        types = [kind for place, kind in enumerate(schema.types) if place not in outs]
        packet = getattr(torch.ops.aten, schema.name.removesuffix("_"), None)
        for overload in packet.overloads() if packet else []:
            other = _private.schema_of(getattr(packet, overload))
            fits = other.types == types and other.result_count == len(schema.targets)
            if fits and not other.targets:
                return getattr(packet, overload)
        return None

    def through_functional(self, *args: Any, **kwargs: Any) -> Any:
        assert self.functional
        values = self.bind(args, kwargs)
        for place in self.schema.targets:
            kwargs.pop(self.schema.names[place], None)
        results = _private.tensors_in(self.functional(*args, **kwargs))
        return self.finish(values, [view_of(result) for result in results])

    def decompose(self, values: list[Any], candidates: Iterator[Callable[..., Any]]) -> Any:
        """The result of the first of `candidates` that works, or `NotImplemented`."""
        schema = self.schema
        is_stale = any(map(_is_stale, _private.tensors_in(values)))
        isolate = functools.partial(_isolated, is_stale=is_stale)
        operands = []
        for place, value in enumerate(values):
            operands.append(
                value if place in schema.targets else _private.map_tensors(isolate, value)
            )
            for target in _private.tensors_in(value) if place in schema.targets else []:
                # A target cannot be replaced by a copy.
                if isolate(target) is not target:
                    _core.obstruct("a change in place that autograd does not see")
        args = [x for place, x in enumerate(operands) if place not in schema.keyword_only]
        kwargs = {schema.names[place]: operands[place] for place in schema.keyword_only}
        read = [x for place, x in enumerate(operands) if place not in schema.targets]
        given = [tensor for tensor in _private.tensors_in(read) if is_ours(tensor)]
        constant = [storage for storage in map(storage_of, given) if not storage.is_tracked]

        for decomposition in candidates:
            with decomposing(self.op):
                try:
                    result = decomposition(*args, **kwargs)
                except _core.Error:
                    raise
                except Exception:
                    # The host will say what is wrong with the arguments, if anything is.
                    continue
                if result is NotImplemented:
                    continue
                # Batch norm updates its statistics in place, without a gradient.
                for storage in constant:
                    storage.untrack()
                return result if schema.targets else _unaliased(result, given)
        return NotImplemented


dispatcher_of = functools.cache(Dispatcher)


@contextlib.contextmanager
def decomposing(op: object) -> Iterator[None]:
    outer = thread.decomposing
    thread.decomposing = (*outer, op)
    try:
        with _private.without_autograd(), _private.without_autocast():
            yield
    finally:
        thread.decomposing = outer


def _is_stale(tensor: Tensor) -> bool:
    """Whether it is an activation whose ops are no longer recorded; see `src/session.rs`."""
    return is_ours(tensor) and flow_into(tensor) == Flow.INNER and not storage_of(tensor).is_tracked


def _isolated(tensor: Tensor, is_stale: bool) -> Tensor:
    """Inside a decomposition, a gradient flows into just the storages that are tracked.

    So an operand of which autograd says otherwise is replaced by a copy. If any operand is stale,
    no gradient flows at all.
    """
    if not is_ours(tensor) or thread.decomposing:
        return tensor
    flow = Flow.STOPPED if is_stale else flow_into(tensor)
    if flow != Flow.LEAF and (flow == Flow.INNER) == storage_of(tensor).is_tracked:
        return tensor
    return tensor_of(_core.copy(view_of(tensor, flow)))


def _unaliased(result: Any, operands: list[Tensor]) -> Any:
    """A decomposition may return an operand or a view of one, where its op returns new memory."""
    seen = {id(tensor.untyped_storage()) for tensor in operands}

    def fresh(tensor: Tensor) -> Tensor:
        if is_ours(tensor) and id(tensor.untyped_storage()) in seen:
            return tensor.clone()
        seen.add(id(tensor.untyped_storage()))
        return tensor

    return _private.map_tensors(fresh, result)
