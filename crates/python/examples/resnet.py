"""ResNet-50 under `torch.compile`, with its batch or its images split over four devices.

Batch norm still sees the whole batch, and a convolution fetches its neighbours' edges.
"""

import argparse

import meshloom
import torch
import transformers
from torch import nn

# For images of [batch, channels, height, width].
SPECS = {"batch": (("x", "y"), None, None, None), "spatial": (None, None, "x", "y")}


def resnet50(classes: int = 10) -> nn.Module:
    config = transformers.ResNetConfig()
    config.num_labels = classes
    return transformers.ResNetForImageClassification(config)


def train(model: nn.Module, split: str | None, batch: int, side: int, steps: int) -> list[float]:
    """Fits one batch of noise. Without a `split` it runs in plain PyTorch, for comparison."""
    images = torch.randn(batch, 3, side, side, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(batch) % 10
    run = model
    if split:
        mesh = meshloom.Mesh(range(4), (2, 2), ("x", "y"))
        run = torch.compile(model.to("meshloom"), backend="meshloom")  # type: ignore[assignment]
        images = meshloom.mark_sharding(images.to("meshloom"), mesh, SPECS[split])
        labels = labels.to("meshloom")

    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    losses = []
    for step in range(steps):
        loss = nn.functional.cross_entropy(run(images).logits, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {step}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=SPECS, default="batch")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--side", type=int, default=224)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    train(resnet50(), options.split, options.batch, options.side, options.steps)
