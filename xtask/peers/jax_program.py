"""Call `main` of a StableHLO program in XLA, again and again. `xtask/probe` is Meshloom's side."""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

import workload

STEP_SECONDS = 0.25
FLOATS = {"f16": jnp.float16, "bf16": jnp.bfloat16, "f32": jnp.float32, "f64": jnp.float64}


def arguments(text: str) -> list[jax.Array]:
    """Uniform values of variance 1, with each argument's index as its seed."""
    arrays = []
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        for seed, tensor in enumerate(ir.SymbolTable(module.operation)["main"].type.inputs):
            dtype = FLOATS.get(str(tensor.element_type))
            if dtype is None:
                raise SystemExit(f"`main` takes {tensor}, but only floats can be made up")
            arrays.append(jnp.asarray(workload.uniform(seed, tuple(tensor.shape), 1), dtype))
    return arrays


def weighted_sum(output: jax.Array) -> float:
    """Weights that repeat from 1 to 7 make the sum change with the elements' order."""
    magnitudes = np.abs(np.asarray(output).astype(np.float64).ravel())
    weights = 1 + np.arange(magnitudes.size) % 7
    return float((magnitudes * weights)[np.isfinite(magnitudes)].sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("--steps", type=int, default=10, help="the first step included")
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    # Handing each call to another thread would cost more than a small program does.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    text = args.program.read_text()
    inputs = arguments(text)

    start = time.perf_counter()
    client = jax.extend.backend.get_backend()
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    executable = client.compile_and_load(text, client.devices()[:1], options)
    compile_seconds = time.perf_counter() - start

    def call() -> list[Any]:
        return [output.block_until_ready() for output in executable.execute(inputs)]

    checksum = sum(weighted_sum(output) for output in call())
    # Only the first step may look at the clock, which runs on while the process is stopped.
    start, repeats = time.perf_counter(), 0
    while time.perf_counter() - start < STEP_SECONDS:
        call()
        repeats += 1
    print(json.dumps({"step": 1, "repeats": repeats, "loss": checksum}), flush=True)
    for step in range(2, args.steps + 1):
        for _ in range(repeats):
            call()
        print(json.dumps({"step": step, "repeats": repeats}), flush=True)
    print(json.dumps({"compile_seconds": compile_seconds}), flush=True)


if __name__ == "__main__":
    main()
