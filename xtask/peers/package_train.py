"""The work of `torch_train.py`, through Meshloom's PyTorch package.

The memory that it reports is the peak beyond what `import torch` takes.
"""

import importlib

import torch

import workload


def main() -> None:
    args = workload.language_flags(["single", "data", "fsdp", "stage"]).parse_args()
    of_pytorch = workload.peak_rss_mb()
    meshloom = importlib.import_module("meshloom")
    torch_model = importlib.import_module("torch_model")

    model = torch_model.load(args.model).to("meshloom")
    vocab = model.config.vocab_size
    mesh = meshloom.Mesh(range(workload.DEVICES), (workload.DEVICES,), (args.layout,))
    if args.layout == "fsdp":
        meshloom.distribute_module(model, mesh, "fsdp")
    if args.layout == "stage":
        model = meshloom.Pipeline(model, mesh, None, min(args.batch, 4), "zero-bubble")
    settings = {"betas": workload.BETAS, "eps": workload.EPS, "weight_decay": workload.WEIGHT_DECAY}
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, **settings)  # type: ignore[arg-type]

    def step(index: int) -> float:
        windows = torch.from_numpy(workload.token_windows(index, args.batch, args.seq, vocab))
        inputs, targets = windows[:, :-1].to("meshloom"), windows[:, 1:].to("meshloom")
        if args.layout in ("data", "fsdp"):
            for rows in (inputs, targets):
                meshloom.mark_sharding(rows, mesh, (args.layout, None))
        loss = torch_model.cross_entropy(model(inputs).logits, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.item())

    run = workload.measure(step, args.steps)
    workload.report("package", args, run, workload.peak_rss_mb() - of_pytorch)


if __name__ == "__main__":
    main()
