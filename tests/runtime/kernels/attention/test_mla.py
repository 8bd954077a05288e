import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from baton_runtime.kernels.reference import NormWeights
from baton_runtime.layers.attention.interface import MLAShape
from baton_runtime.layers.attention.mla_work import MAX_ABSORBED, divide, passes_of
from baton_runtime.layers.rope import RopeCaches
from tests.support.kernels.compare import (
    DEVICE,
    assert_close,
    exact,
    fused,
    metadata_of,
    random,
    torch_kernels,
)
from tests.support.kernels.mla import assert_attends_like_torch

DEEPSEEK = MLAShape(512, 128, 64, 128)
# counts, lengths, padding
STEPS = {
    "one-long-decode": ([1], [777]),
    "uneven-decodes": ([1] * 6, [1, 16, 17, 64, 65, 400]),
    "both-forms": ([1, 2, 40, 3, 2], [70, 2, 45, 203, 66]),
    "several-passes": ([60, 131], [290, 131]),
    "padded-for-a-graph": ([1, 2, 21, 9], [270, 90, 25, 9], 3),
    "padded-decodes": ([1, 1], [130, 3], 2),
    "graph-with-nothing-to-expand": ([3], [100], 2),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("heads", "rank", "width", "rotary"), [(16, 512, 192, 64), (19, 40, 17, 6)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rotate_and_store(heads, rank, width, rotary, interleaved):
    both, cache, norm = (
        random(3, heads * width + rank + rotary),
        random(4, 3, 1, rank + rotary),
        NormWeights(random(rank), 1e-2),
    )
    angles = torch.rand(20, rotary // 2, device=DEVICE) * 6
    positions, slots = torch.tensor([[0, 19, 4], [11, 0, 5]], dtype=torch.int32, device=DEVICE)
    where = torch.cat([angles.cos(), angles.sin()], 1), interleaved, positions, slots
    copies = exact(both), exact(cache), exact(norm)
    for kernels, (x, pool, gain) in ((fused, (both, cache, norm)), (torch_kernels, copies)):
        q, latents = x.split([heads * width, rank + rotary], dim=1)
        kernels.rotate_and_store_mla(q.unflatten(1, (heads, -1)), latents, gain, *where, pool)
    assert_close(both, copies[0])
    assert_close(cache, copies[1])


def test_without_rope_the_queries_and_keys_stay_as_they_are():
    q, latents, cache = random(2, 3, 24), random(2, 40), random(1, 2, 1, 40)
    positions, slots = torch.tensor([[0, 19], [0, 1]], dtype=torch.int32, device=DEVICE)
    cos_sin, norm = RopeCaches(20, 0, 0, DEVICE).unrotated(8), NormWeights(random(32), 1e-2)
    fused.rotate_and_store_mla(rotated := q.clone(), latents, norm, cos_sin, True, positions, slots, cache)
    assert rotated.equal(q) and cache[0, :, 0, 32:].equal(latents[:, 32:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a tile's spare rows divide by zero
@pytest.mark.parametrize("step", STEPS)
def test_attention(step):
    assert_attends_like_torch(3, MLAShape(40, 24, 6, 20), 5, 200, *STEPS[step])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("heads", "widths"), [(2, DEEPSEEK), (33, MLAShape(16, 8, 8, 8))])
def test_attention_of_other_shapes(heads, widths):
    assert_attends_like_torch(heads, widths, 16, 30, *(([1, 20], [100, 20]) if heads == 2 else ([1], [70])))


def test_a_prefix_is_expanded_only_for_enough_queries():
    counts, lengths = [1, 5, 5, 160, 180], [9, 5, 1000, 100_000, 100_000]
    assert divide(DEEPSEEK, counts, lengths, 1) == ([2, 3], [1, 4])
    absorbed, _ = divide(DEEPSEEK, [100] * 50, [9000] * 50, 0)
    assert len(absorbed) == MAX_ABSORBED // 100


sequences = st.lists(st.tuples(st.integers(1, 40), st.integers(0, 300)), min_size=1, max_size=5)


def visible_slots(host, page_size):
    """Of each token, in order."""
    for i, length in enumerate(host.lengths):
        slots = [
            host.pages[host.page_starts[i] + position // page_size] * page_size + position % page_size
            for position in range(length)
        ]
        count = host.query_starts[i + 1] - host.query_starts[i]
        yield from (slots[: length - count + 1 + query] for query in range(count))


@given(sequences, st.integers(1, 200), st.integers(1, 16))
def test_passes_show_each_query_each_of_its_keys_once(sizes, most, step):
    host = metadata_of([count for count, _ in sizes], [sum(size) for size in sizes], 4).host
    seen = [[] for _ in range(host.query_starts[-1])]
    for slots, tiles in passes_of(host, list(range(len(sizes))), 4, most, step):
        assert len(slots) <= most
        for token, count, begin, end, own, resumed in tiles.tolist():
            for query in range(count):
                assert own + query >= begin and resumed == bool(seen[token + query])
                seen[token + query] += slots[begin : min(end, own + query + 1)].tolist()
    assert seen == list(visible_slots(host, 4))
