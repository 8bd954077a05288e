"""The multimodal encoder: a step's image embeddings, their cache, and M-RoPE's positions.

Under M-RoPE an image takes only as many positions as its longer side has cells, so all that follows it is
shifted. Its own tokens are rotated by time, row and column at once. Each gets a spare row at the end of the
cos/sin cache, so the decoder's kernels and graphs are those of any text model.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton_runtime.layers.attention.interface import Attend, PagedSequences
from baton_runtime.layers.attention.within_images import ImageQueries, WithinImages
from baton_runtime.layers.forward_batch import ImageEmbeddings
from baton_runtime.layers.vision.config import VisionConfig
from baton_runtime.model_runner.devices import upload
from baton_runtime.models.interface import Model
from baton_runtime.protocol.images import Image
from baton_runtime.scheduler.limits import EngineLimits
from baton_runtime.scheduler.output import ScheduledBatch

WARM_UP_TOKENS = 1024  # of one image. Attention takes time by an image's square, but no more memory.


class _Part(NamedTuple):
    image: Image
    own: slice  # some of its tokens
    rows: slice  # theirs in the step


class MultimodalEncoder:
    """Only the first stage has the vision encoder, and every stage needs the positions.

    `prepare` fills buffers that stay where they are, so a CUDA graph can hold the other methods.
    """

    def __init__(
        self, model: Model, config: VisionConfig, limits: EngineLimits, device: torch.device
    ) -> None:
        self.encoded = 0  # images so far
        self._encoder, self._config, self._device = model.vision_encoder, config, device
        most, self._mrope = limits.chunk_tokens + limits.max_running, model.mrope
        self._largest = min(config.rules.largest, limits.context_length)
        self._batch_tokens = max(self._largest, limits.chunk_tokens)
        # By digest, oldest first. A later chunk goes on with one, and so does another question about the same
        # image, since the prefix cache lacks the page in which that ends.
        self._cache: dict[bytes, Tensor] = {}
        self._limits, self._kinds, self._queries = limits, model.cache_layout.kinds, list[ImageQueries]()
        self._offsets = torch.zeros(most, dtype=torch.int32, device=device)
        self._offset_tokens = self._embedded_tokens = 0  # beyond these, the buffers hold zeros
        if model.vision_encoder:
            shape = 1 + len(config.deepstack), most, model.hidden_size
            self._embeddings = torch.zeros(shape, dtype=model.dtype, device=device)
            self._is_image = torch.zeros(most, 1, dtype=torch.bool, device=device)

    def prepare(self, step: ScheduledBatch) -> None:
        """Before every step."""
        self._clear()
        if not step.mm_inputs:
            return
        firsts, spare = [0, *accumulate(step.counts)], self._mrope.first if self._mrope else 0
        offsets, parts = np.zeros(len(step.tokens), np.int32), list[_Part]()
        for index, shift, images in step.mm_inputs:
            end, stop = step.ends[index], firsts[index + 1]
            start = end - step.counts[index]
            offsets[firsts[index] : stop] = -shift
            for image in images:
                low, high = max(start, image.start), min(end, image.end)
                rows = slice(stop - end + low, stop - end + high)
                parts.append(_Part(image, slice(low - image.start, high - image.start), rows))
                self._queries.append(ImageQueries(index, rows, low, low - image.start))
                self._write_rotations(parts[-1], image.start - shift)
                shift += image.shift
                offsets[rows] = spare + stop - end
                offsets[rows.stop : stop] = -shift
        if self._mrope:
            self._offset_tokens = len(offsets)
            self._offsets[: len(offsets)] = upload(offsets, self._device)
        if parts and self._encoder:
            self._embedded_tokens = parts[-1].rows.stop
            for batch in self._batches(parts):
                self._embed(batch)

    def fits_graph(self, step: ScheduledBatch) -> bool:
        """A graph has only causal attention."""
        return not (self._config.rules.bidirectional and any(images for _, _, images in step.mm_inputs))

    def within_images(self, attend: list[Attend], groups: Sequence[PagedSequences[Tensor]]) -> list[Attend]:
        """Each cache group's attention for the step that was prepared last, given its causal one."""
        if not (self._config.rules.bidirectional and self._queries):
            return attend
        size, scale = self._limits.page_size, self._config.attention_scale
        return [
            WithinImages(causal, self._queries, sequences, kind, size, scale)
            for causal, sequences, kind in zip(attend, groups, self._kinds, strict=True)
        ]

    def rope_offsets(self, tokens: int) -> Tensor | None:
        """[tokens]: from each token's position to its row of the cos/sin cache. None without M-RoPE."""
        return self._offsets[:tokens] if self._mrope else None

    def embeddings(self, tokens: int) -> ImageEmbeddings | None:
        """None in a later pipeline stage."""
        if not self._encoder:
            return None
        return ImageEmbeddings(
            self._is_image[:tokens], self._embeddings[0, :tokens], self._embeddings[1:, :tokens]
        )

    def warm_up(self) -> None:
        """As many tokens as the encoder takes at once, beside the most that is kept of earlier images."""
        if self._encoder:
            side = math.isqrt(min(self._largest, WARM_UP_TOKENS))
            image = Image(0, side, side, b"", bytes(3 * (side * self._config.rules.cell) ** 2))
            kept = self._embeddings.new_empty(2 * self._batch_tokens, self._embeddings[:, 0].numel())
            self._encoder([image] * -(-self._batch_tokens // image.tokens))
            del kept

    def _clear(self) -> None:
        self._queries = []
        if self._offset_tokens:
            self._offsets[: self._offset_tokens] = 0
        if self._embedded_tokens:
            self._is_image[: self._embedded_tokens] = False
            self._embeddings[1:, : self._embedded_tokens] = 0
        self._offset_tokens = self._embedded_tokens = 0

    def _write_rotations(self, part: _Part, position: int) -> None:
        if self._mrope:
            row, column = np.divmod(np.arange(part.own.start, part.own.stop), part.image.columns)
            positions = position + np.stack([np.zeros_like(row), row, column], axis=1)
            self._mrope.write(part.rows, upload(positions, self._device))

    def _batches(self, parts: list[_Part]) -> Iterator[list[_Part]]:
        """A step may have a few tokens of each of many large images, which do not all fit in memory."""
        batch, sizes = list[_Part](), dict[bytes, int]()
        for part in parts:
            digest = part.image.digest
            if batch and digest not in sizes and sum(sizes.values()) + part.image.tokens > self._batch_tokens:
                yield batch
                batch, sizes = [], {}
            batch.append(part)
            sizes[digest] = part.image.tokens
        yield batch

    def _embed(self, parts: list[_Part]) -> None:
        assert self._encoder
        cache = self._cache
        if new := {image.digest: image for image, _, _ in parts if image.digest not in cache}:
            cache.update(zip(new, self._encoder(list(new.values())), strict=True))
            self.encoded += len(new)
        for image, own, rows in parts:
            cache[image.digest] = embeddings = cache.pop(image.digest)
            self._embeddings[:, rows], self._is_image[rows] = embeddings[:, own], True
        kept = sum(each.shape[1] for each in cache.values())
        while kept > self._batch_tokens and len(cache) > 1:
            kept -= cache.pop(next(iter(cache))).shape[1]
