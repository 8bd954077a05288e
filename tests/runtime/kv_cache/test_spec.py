"""How a model's layers form cache groups."""

import pytest

from baton_runtime.kv_cache.manager import longest_context
from baton_runtime.kv_cache.spec import (
    MAX_GROUPS,
    CacheLayout,
    CacheSpec,
    CacheTensor,
    FullAttention,
    SlidingWindow,
)
from baton_runtime.model_runner.kv_pool import page_token_bytes

FULL, WINDOW = FullAttention(), SlidingWindow(4096)
KEYS = (CacheTensor("k", (0, 1), 1, "uint8"),)


def layout_of(kinds):
    return CacheLayout.of([CacheSpec(kind, KEYS) for kind in kinds])


@pytest.mark.parametrize(
    ("layers", "groups", "depth"),
    [
        ([FULL] * 32, [FULL], 32),
        ([WINDOW] * 32, [WINDOW], 32),
        ([WINDOW, FULL] * 21, [FULL, WINDOW], 21),
        ([WINDOW, WINDOW, WINDOW, FULL] * 12, [FULL, *[WINDOW] * 3], 12),
        (([WINDOW] * 5 + [FULL]) * 5 + [WINDOW] * 4, [FULL, *[WINDOW] * 6], 5),
        ([FULL] * 27 + [WINDOW], [*[FULL] * 7, WINDOW], 4),
    ],
    ids=["Llama", "Mistral", "Gemma 2", "Llama 4", "five to one", "one window"],
)
def test_groups_are_equally_deep_and_share_their_pages_memory(layers, groups, depth):
    layout = layout_of(layers)
    assert list(layout.kinds) == groups and len(groups) <= MAX_GROUPS
    assert [layout.kinds[group] for group, _ in layout.layers] == layers
    assert len(set(layout.layers)) == len(layers)
    assert page_token_bytes(layout.regions(range(len(layers)))) == depth


def test_pipeline_stages_hold_each_layer_of_each_group_once():
    layout = layout_of([WINDOW, WINDOW, WINDOW, FULL] * 3)
    regions = [region for stage in (range(1), range(1, 7), range(7, 12)) for region in layout.regions(stage)]
    held = [(region.group, index) for region in regions for index in range(*region.layers)]
    assert sorted(held) == sorted(layout.layers)


@pytest.mark.parametrize(
    ("kinds", "pages", "tokens"),
    [([FULL], 100, 1600), ([WINDOW], 256, 4096), ([WINDOW], 257, 50_000), ([FULL, WINDOW], 1257, 16_000)],
)
def test_a_window_limits_the_context_only_where_it_does_not_fit_itself(kinds, pages, tokens):
    assert longest_context(kinds, pages, 16, 50_000) == tokens
