"""Between PyTorch's tensors and the native module's views."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any, Final

import torch
from torch import Tensor

from . import _core, _private

NAME: Final = "meshloom"
# Fewer bytes than this are copied faster than their mapping is found.
_LARGE: Final = 2**20


class Flow:
    """Whether a gradient flows into an operand; see `Flow` in `src/storage.rs`."""

    STOPPED: Final = 0
    LEAF: Final = 1
    INNER: Final = 2
    AS_TRACKED: Final = 3


class _Thread(threading.local):
    # The ops that are being decomposed. Autograd sees only the outermost op.
    decomposing: tuple[object, ...] = ()


thread = _Thread()


def device() -> torch.device:
    return torch.device(NAME, 0)


def is_ours(tensor: Tensor) -> bool:
    return tensor.device.type == NAME


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def storage_of(tensor: Tensor) -> _core.Storage:
    try:
        return vars(tensor.untyped_storage())["meshloom"]
    except KeyError:
        problem = f"this tensor is on {tensor.device}; move it with `.to({NAME!r})` first"
        raise _core.Error(problem) from None


def flow_into(tensor: Tensor) -> int:
    if thread.decomposing:
        return Flow.AS_TRACKED
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return Flow.STOPPED
    base = _private.base_of(tensor)
    if base is not tensor and base.requires_grad and _is_cut_off(tensor, base):
        return Flow.STOPPED
    is_leaf = tensor.is_leaf or (base.is_leaf and base.requires_grad)
    return Flow.LEAF if is_leaf else Flow.INNER


def _is_cut_off(view: Tensor, base: Tensor) -> bool:
    """A view that was taken under `no_grad` claims to need a gradient, but passes none on."""
    node, end = view.grad_fn, base.grad_fn
    while node is not None and node is not end and len(edges := node.next_functions) == 1:
        node = edges[0][0]
    return node is None


def view_of(tensor: Tensor, flow: int | None = None) -> _core.View:
    return _core.View(
        storage_of(tensor),
        tensor.shape,
        tensor.stride(),
        int(tensor.storage_offset()),
        dtype_name(tensor.dtype),
        flow_into(tensor) if flow is None else flow,
    )


def tensor_of(view: _core.View) -> Tensor:
    """A new tensor for a view of a storage that PyTorch does not know yet."""
    return adopt(_private.empty_tensor(getattr(torch, view.dtype)), view)


def adopt(tensor: Tensor, view: _core.View) -> Tensor:
    """Makes `tensor` that view."""
    storage = _private.new_storage(device(), view.span * tensor.element_size())
    vars(storage)[NAME] = view.storage
    return _private.point_at(tensor, storage, view.offset, view.shape, view.strides)


def upload(host: Tensor, is_weight: bool = False) -> _core.View:
    """A weight is not copied before its devices are known, so a mapped file is never read whole."""
    if host.layout != torch.strided:
        raise _core.Error(f"the device has no {host.layout} tensors")
    with torch.no_grad(), _private.without_autocast():
        owner = None
        if is_weight and host.is_cpu and host.is_contiguous() and not host.is_neg():
            owner = host.detach() if _is_mapped(host) else _private.frozen_alias(host)
        if owner is None:
            owner = host.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    address = _private.address_of(owner)
    return _core.upload(owner, address, host.shape, host.stride(), dtype_name(host.dtype))


def _is_mapped(host: Tensor) -> bool:
    """Whether it lies in a privately mapped file, and is large enough for that to matter."""
    if host.nbytes < _LARGE or host.untyped_storage().resizable():
        return False
    address = _private.address_of(host)
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for mapping in mappings:
            addresses, permissions, _, _, inode, *_ = mapping.split()
            if address < int(addresses.partition(b"-")[2], 16):
                return inode != b"0" and permissions.endswith(b"p")
    return False


def from_data(data: bytearray, shape: Sequence[int], dtype: str) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
    return torch.frombuffer(data, dtype=getattr(torch, dtype)).view(shape)


def download(tensor: Tensor, cause: str) -> Tensor:
    """The tensor on the CPU. It may be a view of more."""
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    data, order = _core.download(storage_of(tensor), cause)
    memory = from_data(*data).permute(order).reshape(-1).view(tensor.dtype)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def to_argument(value: Any, takes_host_tensors: bool = False) -> object:
    """An argument of an op, as a lowering takes it."""
    if isinstance(value, Tensor):
        if is_ours(value):
            return view_of(value)
        if value.dim() == 0 or takes_host_tensors:
            return upload(value)
        problem = f"an op has tensors on {NAME} and on {value.device}; move them to one device"
        raise _core.Error(problem)
    if isinstance(value, list | tuple):
        return [to_argument(item, takes_host_tensors) for item in value]
    if isinstance(value, torch.dtype | torch.memory_format):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.device | torch.Generator) or value is torch.strided:
        return None
    return value
