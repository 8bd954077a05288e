"""Showing a step's images to the model: their embeddings, and M-RoPE's positions.

Under M-RoPE an image takes only as many positions as its longer side has cells, so all that follows it is
shifted. Its own tokens turn by time, row and column at once. Each gets a row of its own past the end of the
table of rotations, so the decoder's kernels and graphs are those of any text model.
"""

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.layers.vision.config import VisionConfig
from baton_runtime.models.interface import Model
from baton_runtime.protocol.images import Image
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch


class MultimodalEncoder:
    """Only the first stage has the tower, and every stage needs the positions."""

    def __init__(
        self, model: Model, config: VisionConfig, limits: EngineLimits, device: torch.device
    ) -> None:
        self.encoded = 0  # images so far
        self._tower, self._config, self._device = model.vision_encoder, config, device
        most, self._mrope = limits.chunk_tokens + limits.max_running, model.mrope
        self._spare = model.mrope.first if model.mrope else 0
        self._largest = min(config.rules.largest, limits.context_length)
        self._batch_tokens = max(self._largest, limits.chunk_tokens)
        # By digest, oldest first. A later chunk goes on with one, and so does another question about the same
        # image, since the prefix cache lacks the page in which that ends.
        self._recent: dict[bytes, Tensor] = {}
        self._showing = False
        if model.vision_encoder:
            self._embeddings = torch.zeros(most, model.hidden_size, dtype=model.dtype, device=device)
            self._shown = torch.zeros(most, 1, dtype=torch.bool, device=device)

    def prepare(self, step: ScheduledBatch, positions: Tensor) -> None:
        """Before the forward pass, and outside its graph. positions: [padded tokens], changed in place."""
        if self._showing:
            self._shown.zero_()
            self._showing = False
        if not step.mm_inputs:
            return
        firsts = [0, *accumulate(step.counts)]
        offsets = np.zeros(len(step.tokens), np.int32)
        parts: list[tuple[Image, slice, slice]] = []  # an image, some of its tokens, and theirs in the step
        for index, shift, images in step.mm_inputs:
            end, stop = step.ends[index], firsts[index + 1]
            start = end - step.counts[index]
            offsets[firsts[index] : stop] = -shift
            for image in images:
                low, high = max(start, image.start), min(end, image.end)
                own = slice(low - image.start, high - image.start)
                rows = slice(stop - end + low, stop - end + high)
                parts.append((image, own, rows))
                if self._config.sections:
                    self._turn(image, own, rows, image.start - shift)
                shift += image.shift
                offsets[rows] = self._spare + stop - end
                offsets[rows.stop : stop] = -shift
        if self._config.sections:
            positions[: len(offsets)] += self._upload(offsets)
        if parts and self._tower:
            self._show(parts)

    def overlay(self, x: Tensor) -> Tensor:
        """x: [tokens, hidden], the embeddings of the step's token ids."""
        return torch.where(self._shown[: len(x)], self._embeddings[: len(x)], x)

    def warm_up(self) -> None:
        """The most that the tower takes at once, beside the most that is kept of earlier images."""
        if self._tower:
            side = math.isqrt(self._largest)
            columns = -(-self._largest // side)
            pixels = bytes(3 * side * columns * self._config.rules.cell**2)
            kept = self._embeddings.new_empty(2 * self._batch_tokens, self._embeddings.shape[1])
            self._tower([Image(0, side, columns, b"", pixels)] * -(-self._batch_tokens // self._largest))
            del kept

    def _turn(self, image: Image, own: slice, rows: slice, position: int) -> None:
        row, column = np.divmod(np.arange(own.start, own.stop), image.columns)
        places = self._upload(position + np.stack([np.zeros_like(row), row, column], axis=1))
        assert self._mrope
        self._mrope.write(rows, places)

    def _show(self, parts: list[tuple[Image, slice, slice]]) -> None:
        assert self._tower
        known = self._recent
        for batch in self._batches({i.digest: i for i, _, _ in parts if i.digest not in known}):
            known.update(zip((image.digest for image in batch), self._tower(batch), strict=True))
            self.encoded += len(batch)
        for image, own, rows in parts:
            known[image.digest] = embeddings = known.pop(image.digest)
            self._embeddings[rows], self._shown[rows] = embeddings[own], True
        kept = sum(map(len, known.values()))
        while kept > self._batch_tokens and len(known) > 1:
            kept -= len(known.pop(next(iter(known))))
        self._showing = True

    def _batches(self, images: dict[bytes, Image]) -> Iterator[list[Image]]:
        batch, tokens = list[Image](), 0
        for image in images.values():
            if batch and tokens + image.tokens > self._batch_tokens:
                yield batch
                batch, tokens = [], 0
            batch.append(image)
            tokens += image.tokens
        if batch:
            yield batch

    def _upload(self, array: NDArray[np.integer]) -> Tensor:
        host = torch.from_numpy(array)
        return host.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else host
