"""Train BERT, T5, ViT or ResNet in PyTorch."""

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

import tasks
import torch_model
import torch_ranks
import workload


def main() -> None:
    parser = workload.task_flags(["single", "dp"])
    parser.add_argument("--compile", action="store_true", help="torch.compile with inductor")
    args = parser.parse_args()
    mesh = torch_ranks.start(args.layout)
    rank, ranks = (0, 1) if mesh is None else (mesh.get_rank(), mesh.size())
    if args.batch % ranks:
        raise SystemExit(f"--batch must be a multiple of {ranks}")
    task = tasks.load(args)
    model = task.model
    if task.is_convolutional:
        model = model.to(memory_format=torch.channels_last)
    if mesh is not None:
        model = DistributedDataParallel(
            model, gradient_as_bucket_view=True, forward_sync_buffers=False
        )
    optimizer = task.optimizer(args.lr, fused=True)

    def forward(batch: tasks.Batch) -> Tensor:
        with torch_model.autocast("cpu", args.dtype):
            return model(**batch).loss

    loss_of = torch.compile(forward) if args.compile else forward

    def step(index: int) -> float:
        batch = {name: rows.chunk(ranks)[rank] for name, rows in task.batch(index).items()}
        if task.is_convolutional:
            images = batch["pixel_values"]
            batch["pixel_values"] = images.contiguous(memory_format=torch.channels_last)
        loss = loss_of(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item() / ranks

    torch_ranks.measure_and_report(args, step)


if __name__ == "__main__":
    main()
