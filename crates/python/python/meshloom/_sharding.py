"""Meshes, and how tensors are split over them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from . import _core, _origin, _private
from ._tensors import from_data, is_ours, storage_of, view_of

Axis: TypeAlias = str | int
Spec: TypeAlias = Sequence[Axis | Sequence[Axis] | None]
Model = TypeVar("Model", bound=nn.Module)
Optimizer = TypeVar("Optimizer", bound=torch.optim.Optimizer)

# A compiled graph can hold only numbers and text, so it names a mesh by its place here.
_meshes: list[_core.Mesh] = []
_places: dict[object, int] = {}


class Mesh:
    """Devices on a grid, as in PyTorch/XLA. The last axis varies fastest.

    `device_ids` are any of the backend's devices, in any order. The CPU backend makes as many as
    are asked for. Without `axis_names`, specs name the axes by their indices.
    """

    def __init__(
        self,
        device_ids: Iterable[int],
        mesh_shape: Sequence[int],
        axis_names: Sequence[str] | None = None,
    ) -> None:
        self.device_ids = tuple(map(int, device_ids))
        self.mesh_shape = tuple(mesh_shape)
        self.axis_names = None if axis_names is None else tuple(axis_names)
        if min(self.device_ids + self.mesh_shape, default=0) < 0:
            raise _core.Error(f"{self!r} has a negative id or size")
        key = self.device_ids, self.mesh_shape, self.axis_names
        if key not in _places:
            _meshes.append(_core.Mesh(*key))
            _places[key] = len(_meshes) - 1
        self._place = _places[key]

    def size(self) -> int:
        """The number of devices."""
        return math.prod(self.mesh_shape)

    def shape(self) -> dict[Axis, int]:
        """The size of each axis."""
        return dict(
            zip(self.axis_names or range(len(self.mesh_shape)), self.mesh_shape, strict=True)
        )

    def __repr__(self) -> str:
        return f"Mesh({list(self.device_ids)}, {self.mesh_shape}, {self.axis_names})"

    def __reduce__(self) -> tuple[object, ...]:
        return Mesh, (self.device_ids, self.mesh_shape, self.axis_names)


def native(mesh: Mesh) -> _core.Mesh:
    return _meshes[mesh._place]


def _spec_text(spec: Spec) -> str:
    if not isinstance(spec, tuple | list):
        raise _core.Error(f"a spec is a tuple with an entry for each dimension, not {spec!r}")
    entries = [
        _spec_text(entry) if isinstance(entry, tuple | list) else f"{entry}" for entry in spec
    ]
    return "(" + ",".join(entries) + ")"


@_private.hidden_from_dynamo
def _mark(tensor: Tensor, mesh: int, spec: str) -> None:
    _origin.begin_op()
    _core.mark(view_of(tensor), _meshes[mesh], spec)


# As an op with a side effect, a mark stays in a compiled graph.
_library = torch.library.Library("meshloom", "DEF")
_library.define("mark(Tensor tensor, int mesh, str spec) -> ()")
_library.impl("mark", _mark, "CompositeExplicitAutograd")
_library.impl("mark", lambda tensor, mesh, spec: None, "Meta")
torch.fx.node.has_side_effect(torch.ops.meshloom.mark.default)


def mark_sharding(tensor: Tensor, mesh: Mesh, spec: Spec) -> Tensor:
    """Splits `tensor` over `mesh`, in place, and returns it.

    `spec` has an entry for each dimension: an axis, a tuple of axes with the major one first,
    `None` to keep the dimension whole, or `"?"` to leave it to the compiler. Sizes need not divide.

    A weight keeps its layout through every update, and its gradient and optimizer state get it too.
    On an activation, also in compiled code, the mark is a constraint on the compiler.
    """
    torch.ops.meshloom.mark.default(tensor, mesh._place, _spec_text(spec))
    return tensor


def distribute_module(
    model: Model, mesh: Mesh, policy: Literal["auto", "fsdp"] | Mapping[str, Spec]
) -> Model:
    """Lays out the parameters of `model`, which is on the device, and returns it.

    - `"auto"` lets the compiler search for the fastest layout of all that is not marked.
    - `"fsdp"` splits each parameter along its largest dimension: over the axis `fsdp`, or else over
      the first that is not `stage`.
    - A dict gives specs by path. In a pattern, `*` stands for any text within one step of the path,
      and `**` for any text. The last match decides, and what nothing matches is replicated.
    """
    _origin.begin_op()
    parameters = dict(_private.uncompiled(model).named_parameters())
    storages = [storage_of(parameter) for parameter in parameters.values()]
    _origin.name_parameters(model)
    if policy == "auto":
        _core.set_home(storages, _core.Home.auto(native(mesh)))
        return model

    rules: list[tuple[str, str]] = []
    fsdp = None
    if policy == "fsdp":
        axes = [str(axis) for axis in mesh.shape() if axis != "stage"]
        fsdp = "fsdp" if "fsdp" in axes else next(iter(axes), None)
    elif isinstance(policy, Mapping):
        rules = [(pattern, _spec_text(spec)) for pattern, spec in policy.items()]
    else:
        raise _core.Error(f'a policy is "auto", "fsdp" or a dict of specs, not {policy!r}')
    shapes = {path: parameter.shape for path, parameter in parameters.items()}
    for path, spec in native(mesh).specs_for(shapes, rules, fsdp).items():
        _core.mark(view_of(parameters[path]), native(mesh), spec)
    return model


def zero1(optimizer: Optimizer, mesh: Mesh, axis: Axis) -> Optimizer:
    """Splits the state of `optimizer` over `axis` too, as ZeRO-1 does, and returns it.

    Call it after the parameters are marked. Each device of that axis then updates only its part.
    """
    _origin.begin_op()
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            _core.mark_state(view_of(parameter), native(mesh), str(axis))
    lay_out_state(optimizer)
    # State that is made like its parameter is laid out at once, but some starts as a gradient.
    optimizer.register_step_post_hook(lambda optimizer, *_: lay_out_state(optimizer))
    return optimizer


@_private.hidden_from_dynamo
def lay_out_state(optimizer: torch.optim.Optimizer) -> None:
    for parameter, state in optimizer.state.items():
        # Some optimizers also keep entries that belong to no parameter.
        if not (isinstance(parameter, Tensor) and is_ours(parameter)):
            continue
        for tensor in state.values():
            if isinstance(tensor, Tensor) and is_ours(tensor):
                _core.mark_like(view_of(tensor), view_of(parameter))


def local_shards(tensor: Tensor) -> list[Tensor]:
    """The part of `tensor` on each of this process's devices, by device id, on the CPU."""
    _origin.begin_op()
    return [from_data(*data) for data in _core.local_shards(view_of(tensor.detach()))]


def get_sharding_spec(tensor: Tensor) -> str | None:
    """How `tensor` is split, such as `(x,_)`, or `None` if nothing has decided that yet."""
    return _core.spec_of(view_of(tensor))
