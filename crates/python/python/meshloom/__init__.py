"""Trains unchanged PyTorch models on a mesh of devices and a pipeline.

    import meshloom

    mesh = meshloom.Mesh(range(8), (2, 2, 2), ("stage", "x", "y"))
    model = meshloom.distribute_module(model.to("meshloom"), mesh, "auto")
    model = meshloom.Pipeline(model, mesh, num_microbatches=4)

Importing it adds the device `meshloom`, and a `torch.compile` backend of that name.
"""

from . import _install
from ._checkpoints import Checkpoints
from ._core import Error
from ._pipeline import Pipeline
from ._runtime import (
    Plan,
    configure,
    device_count,
    disable_spmd,
    is_spmd,
    mark_step,
    metrics,
    plan,
    process_count,
    process_index,
    sync,
    use_spmd,
)
from ._sharding import (
    Mesh,
    distribute_module,
    get_sharding_spec,
    local_shards,
    mark_sharding,
    zero1,
)

__all__ = [
    "Checkpoints",
    "Error",
    "Mesh",
    "Pipeline",
    "Plan",
    "configure",
    "device_count",
    "disable_spmd",
    "distribute_module",
    "get_sharding_spec",
    "is_spmd",
    "local_shards",
    "mark_sharding",
    "mark_step",
    "metrics",
    "plan",
    "process_count",
    "process_index",
    "sync",
    "use_spmd",
    "zero1",
]

_install.install()
