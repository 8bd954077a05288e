"""Rotary position embeddings: plain, linear, Llama 3's, YaRN and LongRoPE."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

# Takes the checkpoint's `rope_parameters` and the plain frequencies. Returns frequencies and an amplitude.
Scaling = Callable[[Mapping[str, Any], Tensor], tuple[Tensor, float]]


def _llama3(rope: Mapping[str, Any], frequencies: Tensor) -> tuple[Tensor, float]:
    """Pairs that turn often within the trained length stay, slow ones stretch, and those between blend."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = (turns >= high).float() if low == high else ((turns - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept), 1.0


def yarn_amplitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(rope: Mapping[str, Any], frequencies: Tensor) -> tuple[Tensor, float]:
    """The same idea with a blend that is linear in the pair's index, and a correction of the amplitude."""
    pairs, factor = len(frequencies), rope["factor"]

    def pair_that_turns(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return pairs * math.log(wavelength / (2 * math.pi)) / math.log(rope["rope_theta"])

    first, last = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    stretched = ((torch.arange(pairs, device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)
    if rope.get("attention_factor") is not None:
        scale = rope["attention_factor"]
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = yarn_amplitude(factor, rope["mscale"]) / yarn_amplitude(factor, rope["mscale_all_dim"])
    else:
        scale = yarn_amplitude(factor, 1)
    return torch.lerp(frequencies, frequencies / factor, stretched), scale


def _longrope(rope: Mapping[str, Any], frequencies: Tensor) -> tuple[Tensor, float]:
    """Each pair has a stretch of its own, from one list for long sequences and another for short ones."""
    key, original = (
        "long_factor" if rope.get("long") else "short_factor",
        rope["original_max_position_embeddings"],
    )
    if len(rope[key]) != len(frequencies):
        raise TypeError(f"{key} has {len(rope[key])} entries for {len(frequencies)} pairs")
    amplitude = math.sqrt(1 + math.log(max(rope["factor"], 1)) / math.log(original))
    return frequencies / torch.tensor(rope[key], device="cpu"), rope.get("attention_factor") or amplitude


SCALINGS: dict[str, Scaling] = {
    "default": lambda rope, frequencies: (frequencies, 1.0),
    "linear": lambda rope, frequencies: (frequencies / rope["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "yarn": _yarn,
}


def rotation_table(rope: Mapping[str, Any], width: int, length: int, device: torch.device) -> Tensor:
    """float32 [length, width]: each position's cosines, then its sines."""
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, device="cpu").float() / width)
    frequencies, amplitude = SCALINGS[rope["rope_type"]](rope, plain)
    angles = torch.arange(length, device=device).float()[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


def unturned_table(length: int, device: torch.device) -> Tensor:
    """A table that turns one pair by no angle."""
    return torch.tensor([1.0, 0.0], device=device).repeat(length, 1)


def query_growth(growth: float, period: int, length: int, device: torch.device) -> Tensor:
    """float32 [length]: what each position's query is multiplied by."""
    return (torch.arange(1, length + 1, device=device) // period).float().log1p() * growth + 1
