"""Attention for the tokens of an image in a model where they see each other, later ones included."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.kernels.quantized.matrix import read_rows
from baton_runtime.kv_cache.spec import CacheKind, SlidingWindow
from baton_runtime.layers.attention.interface import Attend, PagedSequences

KEYS_AT_ONCE = 1024  # which bounds the memory of an image after a long prefix
HIDDEN = -1e30  # not infinite, so that a query that sees none of some keys gets no NaN from them


class ImageQueries(NamedTuple):
    """An image's tokens in a step: all of them, or those after a cached prefix."""

    sequence: int
    rows: slice  # in the step
    start: int  # the first one's position
    cached: int  # so many of the image's tokens come before it


class WithinImages:
    """Takes a causal `attend` for one cache group, and computes the rows of the `images` again, in torch.

    torch's sums depend on the shapes. So those are the whole image's, however much of it was cached.
    """

    def __init__(
        self,
        attend: Attend,
        images: Sequence[ImageQueries],
        sequences: PagedSequences[Tensor],
        kind: CacheKind,
        page_size: int,
        scale: float,
    ) -> None:
        self._attend, self._scale = attend, scale
        self._window = kind.size if isinstance(kind, SlidingWindow) else 0
        self._images = []
        for sequence, rows, start, cached in images:
            first, end = kind.first_visible(start - cached), start + rows.stop - rows.start
            positions = torch.arange(first, end, device=sequences.pages.device)
            held = positions.clamp(min=kind.first_visible(start))  # the window has freed earlier pages
            pages = sequences.pages[sequences.page_starts[sequence] + held // page_size]
            self._images.append((rows, cached, positions, pages.long() * page_size + held % page_size))

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        out = self._attend(q, keys, values)
        keys, values = keys.flatten(0, 1), values.flatten(0, 1)
        for rows, cached, positions, slots in self._images:
            whole = F.pad(q[rows], (0, 0, 0, 0, cached, 0))
            out[rows] = self._one_image(whole, keys, values, positions, slots)[cached:]
        return out

    def _one_image(self, q: Tensor, keys: Tensor, values: Tensor, positions: Tensor, slots: Tensor) -> Tensor:
        """q: [queries, heads, width], of the last `positions`; keys and values: [slots, kv_heads, width]."""
        grouped = q.float().unflatten(1, (keys.shape[1], -1)) * self._scale
        out, total = torch.zeros_like(grouped), torch.full_like(grouped[..., :1], -torch.inf)
        own = positions[-len(q) :, None, None, None]
        for some, where in zip(positions.split(KEYS_AT_ONCE), slots.split(KEYS_AT_ONCE), strict=True):
            k, v = (read_rows(cache, where, torch.float32) for cache in (keys, values))
            scores = torch.einsum("qhgw,khw->qhgk", grouped, k)
            if self._window:
                scores.masked_fill_(some <= own - self._window, HIDDEN)
            before, total = total, torch.logaddexp(total, scores.logsumexp(-1, keepdim=True))
            out = out * (before - total).exp() + torch.einsum("qhgk,khw->qhgw", (scores - total).exp(), v)
        return out.flatten(1, 2).to(q.dtype)
