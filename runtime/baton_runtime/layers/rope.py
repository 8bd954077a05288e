"""Rotary position embeddings (RoPE): the cos/sin cache, and the ways to scale it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct, structs
from torch import Tensor

# Takes the checkpoint's `rope_parameters` and unscaled frequencies. Returns frequencies and an amplitude.
Scaling = Callable[[Mapping[str, Any], Tensor], tuple[Tensor, float]]


def _llama3(rope: Mapping[str, Any], frequencies: Tensor) -> tuple[Tensor, float]:
    """Pairs that rotate often within the trained length stay, slow ones stretch, and those between blend."""
    rotations = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = (rotations >= high).float() if low == high else ((rotations - low) / (high - low)).clamp(0, 1)
    return torch.lerp(frequencies / rope["factor"], frequencies, kept), 1.0


def yarn_amplitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(rope: Mapping[str, Any], frequencies: Tensor) -> tuple[Tensor, float]:
    """The same idea with a blend that is linear in the pair's index, and a correction of the amplitude."""
    pairs, factor = len(frequencies), rope["factor"]

    def pair_that_rotates(times: float) -> float:
        wavelength = rope["original_max_position_embeddings"] / times
        return pairs * math.log(wavelength / (2 * math.pi)) / math.log(rope["rope_theta"])

    first, last = (
        pair_that_rotates(rope.get("beta_fast") or 32),
        pair_that_rotates(rope.get("beta_slow") or 1),
    )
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


def _proportional(rope: Mapping[str, Any], frequencies: Tensor) -> tuple[Tensor, float]:
    """Only a share of the pairs rotate: the fastest, at the frequencies that they have among all."""
    rotates = torch.arange(len(frequencies), device="cpu") < int(rope["share"] * len(frequencies))
    return frequencies * rotates / rope.get("factor", 1.0), 1.0


SCALINGS: dict[str, Scaling] = {
    "default": lambda rope, frequencies: (frequencies, 1.0),
    "linear": lambda rope, frequencies: (frequencies / rope["factor"], 1.0),
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}


class RopeSpec(Struct, frozen=True, kw_only=True):
    parameters: dict[str, Any]  # as transformers' `rope_parameters`. With "long", LongRoPE never switches.
    rotary_dim: Annotated[int, Meta(gt=0, multiple_of=2)]  # how many of a head's values rotate
    max_positions: int  # the longest context that the scaling allows

    def switch(self, context_length: int) -> int:
        """The longest sequence that takes LongRoPE's short factors, or 0 if no sequence ever switches."""
        longest: int = self.parameters["original_max_position_embeddings"]
        both = self.parameters["rope_type"] == "longrope" and not self.parameters.get("long")
        return longest if both and longest < context_length else 0

    def with_long_factors(self) -> "RopeSpec":
        return structs.replace(self, parameters=self.parameters | {"long": True})

    def cos_sin(self, length: int, device: torch.device) -> Tensor:
        """float32 [length, rotary_dim]: each position's cosines, then its sines."""
        rope, width = self.parameters, self.rotary_dim
        unscaled = 1.0 / rope["rope_theta"] ** (torch.arange(0, width, 2, device="cpu").float() / width)
        frequencies, amplitude = SCALINGS[rope["rope_type"]](rope, unscaled)
        angles = torch.arange(length, device=device).float()[:, None] * frequencies.to(device)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * amplitude


class RopeCaches:
    """A model's cos/sin caches: one for each distinct `RopeSpec`, shared by the layers that have it.

    With a LongRoPE `switch`, a cache has that many rows for short sequences, and then those of long ones.
    M-RoPE's `spare_rows` come last, from `first_spare` on.
    """

    def __init__(self, context_length: int, switch: int, spare_rows: int, device: torch.device) -> None:
        self._context_length, self._switch, self._device = context_length, switch, device
        self.first_spare, self._spare_rows = switch + context_length, spare_rows
        self._caches: list[tuple[RopeSpec | None, Tensor]] = []

    def get(self, spec: RopeSpec | None) -> Tensor:
        """Without a spec (NoPE), the cache rotates one pair by no angle."""
        for known, cache in self._caches:
            if known == spec:
                return cache
        self._caches.append((spec, cache := self._build(spec)))
        return cache

    def unrotated(self, width: int) -> Tensor:
        """A cache that rotates `width` values by no angle. All its rows are one in memory."""
        row = torch.tensor([1.0, 0.0], device=self._device).repeat_interleave(width // 2)
        return row.expand(self.first_spare + self._spare_rows, width)

    def _build(self, spec: RopeSpec | None) -> Tensor:
        length, device = self._context_length, self._device
        if not spec:
            return torch.tensor([1.0, 0.0], device=device).repeat(self.first_spare + self._spare_rows, 1)
        cache = spec.cos_sin(length, device)
        if self._switch:
            cache = torch.cat([cache[: self._switch], spec.with_long_factors().cos_sin(length, device)])
        return torch.cat([cache, cache.new_zeros(self._spare_rows, spec.rotary_dim)])


def sectioned_axes(sections: Sequence[int]) -> list[int]:
    """M-RoPE's axis for each rotary pair: so many for time, then for the row, then for the column."""
    return [axis for axis, pairs in enumerate(sections) for _ in range(pairs)]


def interleaved_axes(sections: Sequence[int], pairs: int) -> list[int]:
    """The axes take turns, so that each has fast and slow pairs. Time gets the turns that others pass up."""
    return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]


class MRopeRows:
    """The spare rows of a cos/sin cache, for image tokens, which rotate by time, row and column at once.

    A token takes spare row i as its position `first + i`, so the kernels are those of any text model.
    """

    def __init__(self, cos_sin: Tensor, first: int, axes: Sequence[int]) -> None:
        self._cos_sin, self.first = cos_sin, first
        self._axes = torch.tensor([*axes, *axes], device=cos_sin.device)

    def write(self, rows: slice, positions: Tensor) -> None:
        """positions: int64 [rows, 3], each token's time, row and column."""
        self._cos_sin[self.first :][rows] = self._cos_sin.gather(0, positions[:, self._axes])
