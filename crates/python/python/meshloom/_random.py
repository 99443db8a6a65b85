"""The device's random state. Each op that draws gets a seed, which is an input of the program."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _State:
    seed: int
    draws: int = 0


_SEEDS = 2**63
_state = _State(torch.initial_seed() % _SEEDS)


def next_seed(generator: torch.Generator | None = None) -> int:
    if generator is not None:
        return int(torch.randint(_SEEDS - 1, (), generator=generator, device="cpu"))
    _state.draws += 1
    # A seed is a key of Threefry, so any two that differ give independent numbers. The odd factor
    # keeps the draws of neighbouring seeds from meeting.
    return (_state.seed + _state.draws * 0x9E3779B97F4A7C15) % 2**64


def manual_seed(seed: int) -> None:
    _state.seed = seed % _SEEDS
    _state.draws = 0


def get_rng_state(device: object = None) -> Tensor:
    return torch.tensor([_state.seed, _state.draws], device="cpu")


def set_rng_state(state: Tensor, device: object = None) -> None:
    _state.seed, _state.draws = state.tolist()
