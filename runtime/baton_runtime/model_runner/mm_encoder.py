"""The multimodal encoder: a step's image embeddings, their cache, and M-RoPE's positions.

Under M-RoPE an image takes only as many positions as its longer side has cells, so all that follows it is
shifted. Its own tokens are rotated by time, row and column at once. Each gets a spare row at the end of the
cos/sin cache, so the decoder's kernels and graphs are those of any text model.
"""

import math
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from baton_runtime.layers.vision.config import VisionConfig
from baton_runtime.model_runner.devices import upload
from baton_runtime.models.interface import Model
from baton_runtime.protocol.images import Image
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch


class MultimodalEncoder:
    """Only the first stage has the vision encoder, and every stage needs the positions."""

    def __init__(
        self, model: Model, config: VisionConfig, limits: EngineLimits, device: torch.device
    ) -> None:
        self.encoded = 0  # images so far
        self._encoder, self._config, self._device = model.vision_encoder, config, device
        most, self._mrope = limits.chunk_tokens + limits.max_running, model.mrope
        self._spare = model.mrope.first if model.mrope else 0
        self._largest = min(config.rules.largest, limits.context_length)
        self._batch_tokens = max(self._largest, limits.chunk_tokens)
        # By digest, oldest first. A later chunk goes on with one, and so does another question about the same
        # image, since the prefix cache lacks the page in which that ends.
        self._cache: dict[bytes, Tensor] = {}
        self._has_images = False
        if model.vision_encoder:
            self._embeddings = torch.zeros(most, model.hidden_size, dtype=model.dtype, device=device)
            self._is_image = torch.zeros(most, 1, dtype=torch.bool, device=device)

    def prepare(self, step: ScheduledBatch, positions: Tensor) -> None:
        """Before the forward pass, and outside its graph. positions: [padded tokens], changed in place."""
        if self._has_images:
            self._is_image.zero_()
            self._has_images = False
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
                    self._write_rotations(image, own, rows, image.start - shift)
                shift += image.shift
                offsets[rows] = self._spare + stop - end
                offsets[rows.stop : stop] = -shift
        if self._config.sections:
            positions[: len(offsets)] += upload(offsets, self._device)
        if parts and self._encoder:
            self._embed(parts)

    def overlay(self, x: Tensor) -> Tensor:
        """x: [tokens, hidden], the embeddings of the step's token ids."""
        return torch.where(self._is_image[: len(x)], self._embeddings[: len(x)], x)

    def warm_up(self) -> None:
        """The most that the encoder takes at once, beside the most that is kept of earlier images."""
        if self._encoder:
            side = math.isqrt(self._largest)
            columns = -(-self._largest // side)
            pixels = bytes(3 * side * columns * self._config.rules.cell**2)
            kept = self._embeddings.new_empty(2 * self._batch_tokens, self._embeddings.shape[1])
            self._encoder([Image(0, side, columns, b"", pixels)] * -(-self._batch_tokens // self._largest))
            del kept

    def _write_rotations(self, image: Image, own: slice, rows: slice, position: int) -> None:
        row, column = np.divmod(np.arange(own.start, own.stop), image.columns)
        positions = upload(position + np.stack([np.zeros_like(row), row, column], axis=1), self._device)
        assert self._mrope
        self._mrope.write(rows, positions)

    def _embed(self, parts: list[tuple[Image, slice, slice]]) -> None:
        assert self._encoder
        cache = self._cache
        for batch in self._batches({i.digest: i for i, _, _ in parts if i.digest not in cache}):
            cache.update(zip((image.digest for image in batch), self._encoder(batch), strict=True))
            self.encoded += len(batch)
        for image, own, rows in parts:
            cache[image.digest] = embeddings = cache.pop(image.digest)
            self._embeddings[rows], self._is_image[rows] = embeddings[own], True
        kept = sum(map(len, cache.values()))
        while kept > self._batch_tokens and len(cache) > 1:
            kept -= len(cache.pop(next(iter(cache))))
        self._has_images = True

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
