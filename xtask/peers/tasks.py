"""A training task for each of BERT, T5, ViT and ResNet: the model, its batches and its optimizer.

PyTorch and Meshloom's package both take their work from here.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import Tensor

import workload
from torch_model import Model

Batch = dict[str, Tensor]  # No `type` statement, as the package also runs before Python 3.12.

MODEL_CLASSES = {
    "bert": "AutoModelForMaskedLM",
    "t5": "AutoModelForSeq2SeqLM",
    "vit": "AutoModelForImageClassification",
    "resnet": "AutoModelForImageClassification",
}
DROPOUT_RATES = ["hidden_dropout_prob", "attention_probs_dropout_prob", "dropout_rate"]
MOMENTUM = 0.9


@dataclass
class Task:
    model: Model
    batch: Callable[[int], Batch]
    """The model's keyword arguments at a step, labels included."""
    is_convolutional: bool

    def optimizer(self, lr: float, fused: bool | None = None) -> torch.optim.Optimizer:
        weights = self.model.parameters()
        if self.is_convolutional:
            return torch.optim.SGD(weights, lr, MOMENTUM, fused=fused)
        betas, eps, decay = workload.BETAS, workload.EPS, workload.WEIGHT_DECAY
        return torch.optim.AdamW(weights, lr, betas, eps, decay, fused=fused)


def load(args: argparse.Namespace) -> Task:
    config = transformers.AutoConfig.from_pretrained(args.model)
    if config.model_type not in MODEL_CLASSES:
        raise SystemExit(f"model_type {config.model_type} is not one of {list(MODEL_CLASSES)}")
    config.use_cache = False
    for rate in DROPOUT_RATES:
        if hasattr(config, rate):
            setattr(config, rate, 0.0)
    torch.manual_seed(0)  # For any weight that the checkpoint lacks.
    model_class = getattr(transformers, MODEL_CLASSES[config.model_type])
    model = model_class.from_pretrained(args.model, config=config, dtype=torch.float32).train()
    if config.model_type in ("bert", "t5"):
        batch = _text(args, config.vocab_size)
    else:
        batch = _images(args, config.num_labels)
    return Task(model, batch, is_convolutional=config.model_type == "resnet")


def _text(args: argparse.Namespace, vocab: int) -> Callable[[int], Batch]:
    def batch(step: int) -> Batch:
        windows = torch.from_numpy(workload.token_windows(step, args.batch, args.seq, vocab))
        return {"input_ids": windows[:, :-1].contiguous(), "labels": windows[:, 1:].contiguous()}

    return batch


def _images(args: argparse.Namespace, classes: int) -> Callable[[int], Batch]:
    """Both halves of a batch are equal.

    Batch norm sees one half on each rank of DDP, and the whole batch on a mesh. With equal halves
    both find the same statistics, so their losses can be compared.
    """
    if args.batch % 2:
        raise SystemExit("--batch must be even for images")
    half = args.batch // 2
    images = torch.from_numpy(workload.uniform(0, (half, 3, args.side, args.side), 1))
    images = images.repeat(2, 1, 1, 1)

    def batch(step: int) -> Batch:
        labels = (step * half + torch.arange(half)) * 7919 % classes
        return {"pixel_values": images, "labels": labels.repeat(2)}

    return batch
