"""Fine-tunes T5-small on two pipeline stages, to write numbers in words."""

import meshloom
import torch
import transformers
from torch import Tensor, nn

NAME = "google-t5/t5-small"
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def examples(numbers: list[int]) -> dict[str, Tensor]:
    """Padded to one length, so that every batch runs the same program."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    questions = [f"spell: {' '.join(str(number))}" for number in numbers]
    answers = [" ".join(DIGITS[int(digit)] for digit in str(number)) for number in numbers]
    padded = {"padding": "max_length", "max_length": 12, "return_tensors": "pt"}
    batch = dict(tokenizer(questions, text_target=answers, **padded))
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    return batch


def distribute(model: nn.Module) -> nn.Module:
    mesh = meshloom.Mesh(range(2), (2,), ("stage",))
    return meshloom.Pipeline(model.to("meshloom"), mesh, num_microbatches=4)


def train(model: nn.Module, data: dict[str, Tensor], rows: int) -> list[float]:
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4, eps=1e-6)
    losses = []
    for start in range(0, len(data["labels"]), rows):
        loss = model(**{name: x[start : start + rows].to(device) for name, x in data.items()}).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        print(f"step {len(losses)}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(NAME)
    train(distribute(model).train(), examples(torch.randint(10, 10_000, (640,)).tolist()), rows=16)
    question = examples([2718])["input_ids"].to("meshloom")
    answer = model.eval().generate(question, max_new_tokens=6)
    print("2718 is", transformers.AutoTokenizer.from_pretrained(NAME).decode(answer[0], True))
