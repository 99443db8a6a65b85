"""The work of `torch_task.py`, through Meshloom's PyTorch package."""

import importlib

import tasks
import torch_model
import workload


def main() -> None:
    args = workload.task_flags(["single", "data"]).parse_args()
    meshloom = importlib.import_module("meshloom")
    task = tasks.load(args)
    model = task.model.to("meshloom")
    mesh = meshloom.Mesh(range(workload.DEVICES), (workload.DEVICES,), ("data",))
    optimizer = task.optimizer(args.lr)

    def step(index: int) -> float:
        batch = {name: rows.to("meshloom") for name, rows in task.batch(index).items()}
        if args.layout == "data":
            for rows in batch.values():
                meshloom.mark_sharding(rows, mesh, ("data", *[None] * (rows.ndim - 1)))
        with torch_model.autocast("meshloom", args.dtype):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())  # Launches the step, and waits for it.

    run = workload.measure(step, args.steps)
    workload.report("package", args, run, workload.peak_rss_mb())


if __name__ == "__main__":
    main()
