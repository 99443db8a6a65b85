"""Pipelines."""

import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _core, _origin, _private
from ._sharding import Mesh, native
from ._tensors import is_ours, storage_of, tensor_of, view_of


class Pipeline(nn.Module):
    """Runs `model` in stages along the mesh's axis `stage`, on microbatches.

    It has the model's own parameters under the same names, and passes other attributes on to it.
    The loss and the gradients are those of the whole batch, also where the loss is computed outside
    the model. The batch is the arguments that share their first dimension with the first tensor.

    Args:
        model: A module on the device.
        mesh: Without an axis `stage`, the microbatches only accumulate gradients.
        pipeline_cuts: The modules after which a stage ends, such as `"layers.4"`. By default the
            stages are balanced by cost.
        num_microbatches: It need not divide the batch.
        schedule: `gpipe`, `1f1b`, `interleaved`, `zero-bubble` or `zero-bubble-v`.
    """

    module: nn.Module

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        pipeline_cuts: Sequence[str] | None = None,
        num_microbatches: int = 1,
        schedule: str = "1f1b",
    ) -> None:
        super().__init__()
        if isinstance(pipeline_cuts, str) or num_microbatches < 1:
            raise _core.Error("a pipeline takes a list of cuts, and at least one microbatch")
        self._settings = mesh, list(pipeline_cuts or []), num_microbatches, schedule
        vars(self)["module"] = model
        self.training = model.training
        self._take_over(model.parameters())

    def _take_over(self, parameters: Iterable[Tensor]) -> None:
        mesh, cuts, microbatches, schedule = self._settings
        home = _core.Home.pipeline(native(mesh), cuts, microbatches, schedule)
        _core.set_home([storage_of(parameter) for parameter in parameters], home)
        model = _private.uncompiled(self.module)
        _origin.name_parameters(model)
        _private.share_contents(self, model)
        self.__class__ = _with_signature_of(type(self), type(model))

    def __reduce__(self) -> tuple[object, ...]:
        """The class that has the model's signature cannot be imported, so a copy makes its own."""
        return _blank, (type(self).__base__,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # `torch.load` may have put them on the host.
        self._take_over(filter(is_ours, self.module.parameters()))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        (args, kwargs), copies = _begin(args, kwargs)
        outputs = self.module(*args, **kwargs)
        _end(copies)
        return outputs

    def train(self, mode: bool = True) -> "Pipeline":
        self.module.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return _private.uncompiled(self.module).state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return _private.uncompiled(self.module).load_state_dict(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self):
            raise AttributeError(name)
        return getattr(self.module, name)


def _blank(pipeline: type[Pipeline]) -> Pipeline:
    return pipeline.__new__(pipeline)


def _with_signature_of(pipeline: type[Pipeline], model: type[nn.Module]) -> type[Pipeline]:
    """Trainers find a model's inputs and labels by its class's name and `forward`."""

    def forward(self: Pipeline, *args: Any, **kwargs: Any) -> Any:
        return pipeline.forward(self, *args, **kwargs)

    vars(forward)["__signature__"] = inspect.signature(model.forward)
    return type(f"Pipeline{model.__name__}", (pipeline,), {"forward": forward})


@_private.hidden_from_dynamo
def _begin(args: Any, kwargs: Any) -> Any:
    """The same arguments, with copies of the batch's tensors that the pipeline knows.

    It also gives each of those tensors with its copy.
    """
    _origin.begin_op()
    tensors = [x for x in _private.tensors_in((args, kwargs)) if is_ours(x) and x.dim() > 0]
    if not tensors:
        raise _core.Error(
            "a pipeline needs a batch: a tensor on the device, with a row for each example"
        )
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise _core.Error(
            "a pipeline gives no gradient for its inputs; move what makes them into it"
        )
    batch = [tensor for tensor in tensors if len(tensor) == len(tensors[0])]
    views = _core.begin_pipeline([view_of(tensor) for tensor in batch])
    copies = {id(tensor): tensor_of(view) for tensor, view in zip(batch, views, strict=True)}

    def replaced(tensor: Tensor) -> Tensor:
        return copies.get(id(tensor), tensor)

    return _private.map_tensors(replaced, (args, kwargs)), [(x, replaced(x)) for x in batch]


@_private.hidden_from_dynamo
def _end(copies: list[tuple[Tensor, Tensor]]) -> None:
    # The caller sees what the model has done to its inputs in place.
    for tensor, copy in copies:
        if storage_of(copy).writes:
            tensor.copy_(copy)
    _origin.begin_op()
    _core.end_pipeline()
