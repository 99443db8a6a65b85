"""Ten blocks in two stages of 32 devices each: marks, a cut by name and `torch.compile`."""

import meshloom
import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, 4 * width, bias=False)
        self.fc2 = nn.Linear(4 * width, width, bias=False)
        nn.init.normal_(self.fc1.weight, std=(1.6 / width) ** 0.5)
        nn.init.normal_(self.fc2.weight, std=(4 * width) ** -0.5)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.fc1(x).relu())


class StackedLinear(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(Block(width) for _ in range(10)))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


def distribute(model: nn.Module) -> nn.Module:
    mesh = meshloom.Mesh(range(64), (2, 1, 32), ("stage", "x", "y"))
    for block in model.to("meshloom").modules():
        if isinstance(block, Block):
            meshloom.mark_sharding(block.fc1.weight, mesh, ("y", "x"))
            meshloom.mark_sharding(block.fc2.weight, mesh, ("x", "y"))
    pipeline = meshloom.Pipeline(model, mesh, pipeline_cuts=["layers.4"], num_microbatches=4)
    pipeline.compile(backend="meshloom")
    return pipeline


def train(model: nn.Module, width: int, steps: int) -> list[float]:
    device = next(model.parameters()).device
    data, target = torch.randn(2, 4, 2, width, generator=torch.Generator().manual_seed(0))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for step in range(steps):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(data.to(device)), target.to(device))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    train(distribute(StackedLinear(256)), width=256, steps=20)
    print(meshloom.plan())
