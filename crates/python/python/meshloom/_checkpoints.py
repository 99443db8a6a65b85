"""Sharded checkpoints."""

import base64
import io
import os
from typing import Any, Protocol

import torch
from torch import Tensor

from . import _core, _origin, _private, _random
from ._tensors import dtype_name, is_ours, tensor_of, view_of

# The note that holds all but the device's tensors: `torch.save` of the states, in base 64, with
# a meta tensor in the place of each of those.
_OUTLINE = "torch.outline"


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Checkpoints:
    """A folder of checkpoints. Each device writes its own shards, and any mesh can resume.

    A checkpoint appears whole or not at all. One with a NaN or an infinity is refused.

    Args:
        folder: It is made by the first save. All processes must share it.
        keep_last: How many of the newest to keep. The default is all.
    """

    def __init__(self, folder: str | os.PathLike[str], keep_last: int | None = None) -> None:
        self._folder = _core.Checkpoints(folder, keep_last)

    def save(self, step: int, **objects: Stateful) -> None:
        """Saves models, optimizers, schedulers and the random state, in the background.

        It first waits for the previous save, and raises that one's error.
        """
        _origin.begin_op()
        views = {}

        def outline(path: tuple[object, ...], leaf: object) -> object:
            if not (isinstance(leaf, Tensor) and is_ours(leaf)):
                return leaf
            views[_name(path)] = view_of(leaf.detach())
            return torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")

        states = {name: stateful.state_dict() for name, stateful in objects.items()}
        randomness = [torch.get_rng_state(), _random.get_rng_state()]
        file = io.BytesIO()
        torch.save([_private.map_with_path(outline, states), randomness], file)
        self._folder.save(step, views, {_OUTLINE: base64.b64encode(file.getvalue()).decode()})

    def wait(self) -> None:
        """Waits for a save in progress, and raises its error."""
        self._folder.wait()

    def restore(self, **objects: Stateful) -> int | None:
        """Loads the newest good checkpoint, if there is one, into `objects`, and gives its step.

        Mark the model first. Each device then reads only its own parts.
        """
        _origin.begin_op()
        checkpoint = self._folder.latest()
        if checkpoint is None:
            return None
        if _OUTLINE not in checkpoint.notes:
            raise _core.Error(
                f"the checkpoint of step {checkpoint.step} was not saved from PyTorch"
            )
        file = io.BytesIO(base64.b64decode(checkpoint.notes[_OUTLINE]))
        outline, (host_randomness, device_randomness) = torch.load(file, weights_only=True)
        if missing := objects.keys() - outline.keys():
            raise _core.Error(f"the checkpoint has {sorted(outline)}, and no {sorted(missing)}")

        types = {}

        def note_type(path: tuple[object, ...], leaf: object) -> None:
            if isinstance(leaf, Tensor) and leaf.is_meta:
                types[_name(path)] = leaf.shape, dtype_name(leaf.dtype)

        _private.map_with_path(note_type, outline)
        views = checkpoint.load(types)

        def loaded(path: tuple[object, ...], leaf: object) -> object:
            return tensor_of(views[_name(path)]) if _name(path) in views else leaf

        states = _private.map_with_path(loaded, outline)
        for name, stateful in objects.items():
            stateful.load_state_dict(states[name])
        torch.set_rng_state(host_randomness)
        _random.set_rng_state(device_randomness)
        return checkpoint.step


def _name(path: tuple[object, ...]) -> str:
    """Such as `model.layers.0.weight`. A step of a path is a dict's key or a list's index."""
    return ".".join(str(getattr(step, "key", getattr(step, "idx", step))) for step in path)
