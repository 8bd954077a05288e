from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from baton_runtime.layers.moe.expert_placement import (
    balanced_placement,
    improved_placement,
    moves,
    rank_loads,
)


def first_held(experts, slots):
    return [slot % experts for slot in range(slots)]


def zipf(rng, experts):
    weights = rng.permutation(1 / np.arange(1, experts + 1))
    return weights / weights.sum()


def imbalance(loads, held, ranks):
    return max(rank_loads(loads, held, ranks)) * ranks / sum(loads)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("experts", "slots", "ranks"), [(12, 16, 4), (64, 72, 8), (128, 144, 16), (256, 288, 32), (256, 320, 64)]
)
def test_under_a_zipf_load_the_busiest_rank_ends_within_a_tenth_of_the_mean(experts, slots, ranks, seed):
    rng, held = np.random.default_rng(seed), first_held(experts, slots)
    seen, later = rng.multinomial(1_000_000, zipf(rng, experts), 2).tolist()
    assert imbalance(later, held, ranks) > 1.1
    better = improved_placement(seen, held, ranks)
    assert imbalance(later, better, ranks) <= 1.1
    assert improved_placement(later, better, ranks) is None


@pytest.mark.parametrize("tokens", [0, 10, 1000, 100_000])
def test_chance_moves_no_expert(tokens):
    for loads in np.random.default_rng(0).multinomial(tokens, [1 / 64] * 64, 20).tolist():
        assert improved_placement(loads, first_held(64, 64), 8) is None


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=12), st.integers(2, 5), st.integers(0, 2))
def test_every_expert_keeps_a_slot_and_the_moves_lead_there(loads, ranks, spare):
    each = min(len(loads), -(-len(loads) // ranks) + spare)
    held = first_held(len(loads), each * ranks)
    placement = balanced_placement(loads, held, ranks)
    assert set(placement) == set(range(len(loads))) and max(Counter(placement).values()) <= ranks
    sources = {slot: source for source, slot in moves(held, placement, ranks)}
    assert [held[sources.get(slot, slot)] for slot in range(len(held))] == placement
    assert all(held[slot] != placement[slot] for slot in sources)
