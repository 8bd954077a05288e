"""An image's tokens get the same bits, wherever a cached prefix ends among them."""

import pytest
import torch

from baton_runtime.kv_cache.spec import FullAttention, SlidingWindow
from baton_runtime.layers.attention.interface import PagedSequences
from baton_runtime.layers.attention.within_images import ImageQueries, WithinImages

START, TOKENS, PAGE_SIZE, PAGES = 1500, 64, 16, 100


@pytest.mark.parametrize("kind", [FullAttention(), SlidingWindow(1100), SlidingWindow(24)], ids=str)
@pytest.mark.parametrize("cached", [4, 36, 63])
def test_a_cached_prefix_changes_no_bit_and_freed_pages_are_not_read(kind, cached):
    torch.manual_seed(0)
    q, (keys, values) = torch.randn(TOKENS, 4, 32), torch.randn(2, PAGES, PAGE_SIZE, 2, 32)
    sequences = PagedSequences(None, torch.tensor([0]), None, None, torch.arange(PAGES))

    def attend(cached):
        image = ImageQueries(0, slice(0, TOKENS - cached), START + cached, cached)
        within = WithinImages(lambda q, *_: torch.zeros_like(q), [image], sequences, kind, PAGE_SIZE, 0.2)
        return within(q[cached:], keys, values)

    whole = attend(0)
    for cache in keys, values:
        cache[: kind.first_visible(START + cached) // PAGE_SIZE] = torch.nan
    assert torch.equal(attend(cached), whole[cached:])
