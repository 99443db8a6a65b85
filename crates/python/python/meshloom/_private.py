"""Every use of PyTorch's private or experimental interfaces. A new PyTorch can break only these."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
import torch._decomp
import torch._dynamo
import torch._tensor_str
import torch.utils._pytree
import torch.utils.checkpoint
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import _core

Op: TypeAlias = torch._ops.OpOverload
Function = TypeVar("Function", bound=Callable[..., Any])

_C: Any = torch._C
_CPU = _C.DispatchKeySet(_C.DispatchKey.CPU)
_AUTOCAST = _C.DispatchKeySet(_C.DispatchKey.AutocastPrivateUse1)

flatten: Callable[..., Any] = torch.utils._pytree.tree_flatten
unflatten: Callable[..., Any] = torch.utils._pytree.tree_unflatten
map_with_path: Callable[..., Any] = torch.utils._pytree.tree_map_with_path


def map_tensors(change: Callable[[Tensor], Any], tree: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, change, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


# The device.

guard_type = _core.ErrorCatcher(_C._autograd.DeviceType.PrivateUse1)


def register_device(name: str, module: object) -> None:
    """Names the spare device type, without letting it become `torch.accelerator`."""
    accelerator = _C._accelerator_getAccelerator()
    guard = type("Guard", (_C._acc.DeviceGuard,), {"type_": guard_type})()
    _setup_privateuseone_for_python_backend(name, module, device_guard=guard)
    _C._accelerator_getAccelerator = lambda: accelerator
    # C++ still takes the device for the accelerator, and would ask it for an allocator.
    _C._accelerator_isAllocatorInitialized = lambda: False


def new_storage(device: torch.device, size: int) -> torch.UntypedStorage:
    """A storage with no memory. Each has its own address, by which savers find tied tensors."""
    global _next_address
    _next_address += size + 64
    return _C._construct_storage_from_data_pointer(_next_address, device, size)


# Nothing can be mapped this high, so no stray access can reach memory.
_next_address = 2**60
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset


def point_at(
    tensor: Tensor,
    storage: torch.UntypedStorage,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
) -> Tensor:
    return _set_storage.redispatch(_CPU, tensor, storage, offset, shape, strides)


def empty_tensor(dtype: torch.dtype) -> Tensor:
    return _C._acc.create_empty_tensor((0,), dtype)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which this is a view to autograd, or else this one."""
    base = tensor._base
    return tensor if base is None else base


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, FakeTensor)


def is_transformed(tensor: Tensor) -> bool:
    """Whether `torch.func` has wrapped it. It then has no storage."""
    return _C._functorch.is_functorch_wrapped_tensor(tensor)


def frozen_alias(tensor: Tensor) -> Tensor | None:
    """The same memory, which a later write to `tensor` copies first, if PyTorch can do that."""
    # NumPy may write to such a storage unseen, and that of `torch.load` has no allocator to copy
    # with, so that the write would crash.
    if not tensor.untyped_storage().resizable():
        return None
    try:
        return torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return None


def address_of(tensor: Tensor) -> int:
    """Unlike `data_ptr`, this does not count as a write."""
    return _C._data_address(tensor) + int(tensor.storage_offset()) * tensor.element_size()


def pickled_on_host(host: Tensor, like: Tensor) -> tuple[Any, ...]:
    """What `__reduce_ex__` gives for a tensor that is rebuilt from the CPU's `host`."""
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild, (host, like.dtype, str(like.device), like.requires_grad)


# Ops.


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    names: list[str]
    types: list[str]
    defaults: list[object]
    # The places of the arguments that the op writes, and of those that can only be passed by name.
    targets: list[int]
    keyword_only: list[int]
    result_count: int
    is_aten: bool


@functools.cache
def schema_of(op: Op) -> Schema:
    arguments = op._schema.arguments
    return Schema(
        name=op._schema.name.partition("::")[2],
        overload=op._schema.overload_name,
        names=[argument.name for argument in arguments],
        types=[str(argument.type) for argument in arguments],
        defaults=[argument.default_value for argument in arguments],
        targets=[i for i, x in enumerate(arguments) if x.alias_info and x.alias_info.is_write],
        keyword_only=[i for i, argument in enumerate(arguments) if argument.kwarg_only],
        result_count=len(op._schema.returns),
        is_aten=op.namespace == "aten",
    )


def explicit_composites() -> Iterator[Op]:
    """ATen's ops that PyTorch would run by calling other ops, below autograd."""
    keys = ["CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"]
    for name in itertools.chain(*map(_C._dispatch_get_registrations_for_dispatch_key, keys)):
        namespace, _, qualified = name.partition("::")
        packet, _, overload = qualified.partition(".")
        if namespace == "aten":
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def decompositions_of(op: Op) -> Iterator[Callable[..., Any]]:
    """PyTorch's ways to compute `op` by other ops: in Python, and then in C++."""
    if op in torch._decomp.decomposition_table:
        yield torch._decomp.decomposition_table[op]
    for key in ["CompositeImplicitAutograd", "CompositeExplicitAutograd"]:
        if _C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
            yield functools.partial(op._op_dk, getattr(_C.DispatchKey, key))


def run_as_on_cpu(op: Op, *args: Any, **kwargs: Any) -> Any:
    """For an op that touches only sizes and strides."""
    return op.redispatch(_CPU, *args, **kwargs)


def without_autograd() -> contextlib.AbstractContextManager[None]:
    return _C._AutoDispatchBelowAutograd()


def without_autocast() -> contextlib.AbstractContextManager[None]:
    return _C._ExcludeDispatchKeyGuard(_AUTOCAST)


def hidden_from_dynamo(function: Function) -> Function:
    """Between graph breaks, Dynamo would otherwise compile the device's own Python."""
    return torch.compiler.disable(function)


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    torch._dynamo.register_backend(backend, name=name)


# Autograd.


def is_python_function(node: object) -> bool:
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def function_of(node: Any) -> type:
    return node._forward_cls


# Whether a hook has ever been put on a node. PyTorch does not say on which.
_nodes_have_hooks = False


def watch_node_hooks() -> None:
    def note(original: Callable[..., Any], *args: Any) -> Any:
        global _nodes_have_hooks
        _nodes_have_hooks = True
        return original(*args)

    wrap(torch.autograd.Function, "_register_hook", note)


def has_hooks(node: Any) -> bool:
    """A node's hooks can be seen only through the handle of a further one."""
    for register in [node.register_prehook, node.register_hook] if _nodes_have_hooks else []:
        with register(lambda *_: None) as handle:
            if len(handle.hooks_dict_ref()) > 1:
                return True
    return False


def keeps_graph() -> bool:
    """Whether the running backward pass was told to retain its graph."""
    return _C._autograd._get_current_graph_task_keep_graph()


# Replacing functions of PyTorch's. A wrapper takes the original, and then its arguments.


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


def wrap_engine(wrapper: Callable[..., Any]) -> None:
    """Both `backward` and `grad` go through this."""
    wrap(torch.autograd, "_engine_run_backward", hidden_from_dynamo(wrapper))


def wrap_formatting(wrapper: Callable[..., Any]) -> None:
    wrap(torch._tensor_str, "_tensor_str", wrapper)


def wrap_checkpoint(generator: Callable[..., Any], reentrant: Callable[..., Any]) -> None:
    """`checkpoint` itself is imported by name everywhere, so its two halves are replaced."""
    module = torch.utils.checkpoint
    name = "_checkpoint_without_reentrant_generator"
    wrap(module, f"{name}_impl" if hasattr(module, f"{name}_impl") else name, generator)
    wrap(module.CheckpointFunction, "apply", reentrant)


def is_checkpoint_node(target: object) -> bool:
    return target is torch.ops.higher_order.tag_activation_checkpoint


def share_contents(wrapper: torch.nn.Module, model: torch.nn.Module) -> None:
    """Gives `wrapper` the very children, parameters and buffers of `model`."""
    for name in ["_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"]:
        vars(wrapper)[name] = vars(model)[name]


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    return vars(model).get("_modules", {}).get("_orig_mod", model)
