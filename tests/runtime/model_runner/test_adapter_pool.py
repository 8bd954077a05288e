"""Adapters come into the pool and leave it while a runner serves."""

import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch

from baton_runtime.kernels.reference import Kernels
from baton_runtime.model_runner import adapter_pool, memory
from baton_runtime.options import OutOfMemory
from tests.support.models.adapters import EVERYWHERE, assert_logits_match_peft, write_adapter
from tests.support.models.checkpoints import random_prompts
from tests.support.runners.adapter_steps import AdapterSteps, batches_for, by_sequence
from tests.support.runners.graphs import FakeGraphs
from tests.support.runners.in_process import load_runner

PROMPTS = random_prompts(9, 1, 20, 5)
KINDS = (
    EVERYWHERE,
    EVERYWHERE | {"rank_pattern": {"v_proj": 20, "down_proj": 1}},
    {"r": 3, "target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]},
    {"r": 33, "target_modules": ["o_proj"]},
)
# A rank of each of the seven matrices of the two layers has this many values, of 4 bytes.
BYTES_PER_RANK = 2 * (2 * 128 + 2 * 96 + 3 * 160) * 4


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    return [write_adapter(tmp_path_factory.mktemp("lora"), tiny_model, i, **k) for i, k in enumerate(KINDS)]


def test_logits_are_pefts_after_a_load_an_eviction_a_move_and_a_reload(tiny_model, adapters):
    steps = AdapterSteps(tiny_model, lora_pool_gib=11 * BYTES_PER_RANK / 2**30)
    ids = ["", *map(steps.add, adapters)]
    held = {0: 0}  # each slot's adapter, from 1
    for changes in ({1: 3, 2: 1, 127: 4}, {1: 0, 127: 0, 3: 2}, {2: 4, 3: 3, 1: 1}):
        held = {slot: n for slot, n in (held | changes).items() if n or not slot}
        prompts, new = PROMPTS[: len(held)], [(slot, ids[n]) for slot, n in changes.items()]
        recorded = steps.generate(prompts, list(held), new, count=2)
        assert_logits_match_peft(tiny_model, adapters, held.values(), prompts, *recorded)


def test_any_adapters_whose_sizes_fit_are_found_where_the_table_says(tiny_model, adapters, monkeypatch):
    monkeypatch.setattr(adapter_pool, "MOVE_VALUES", 4000)
    runner, rng = load_runner(tiny_model, lora_pool_gib=130_000 / 2**30), random.Random(0)
    store, pool, held = runner.adapter_store, runner.adapter_pool, {}
    stored = [store.add("test", source) for source in adapters]
    move = mock.Mock(wraps=pool._move)
    monkeypatch.setattr(pool, "_move", move)

    def matrices(slot):
        return [
            torch.cat(
                [each.flatten() for each in update.matrices(entry, linear.columns.size, height)]
            ).tolist()
            for linear, update in pool.for_tokens(torch.zeros(1)).updates.items()
            for entry, height in zip(update.table[:, slot].tolist(), update.heights, strict=True)
        ]

    alone = {None: matrices(1)}
    for each in stored:
        pool.update([(1, each.id)])
        alone[each] = matrices(1)
    held[1] = stored[-1]
    for _ in range(60):
        slot, changes = rng.randrange(1, 7), []
        held[slot] = rng.choice(stored)
        while sum(each.size for each in held.values()) > runner.limits.adapter_bytes:
            del held[evicted := rng.choice([other for other in held if other != slot])]
            changes.append((evicted, ""))
        pool.update([*changes, (slot, held[slot].id)])
        assert all(matrices(number) == alone[held.get(number)] for number in range(7))
    assert move.call_count > 5


def test_an_adapter_gives_the_same_bits_from_any_slot_and_place(tiny_model, adapters):
    steps = AdapterSteps(tiny_model)
    one, other = map(steps.add, adapters[1:3])
    _, first = steps.generate(PROMPTS[:1], [1], [(1, one)])
    _, again = steps.generate(PROMPTS[:1], [90], [(1, other), (90, one)])
    assert torch.equal(first, again)


def test_steps_without_adapters_run_the_graphs_and_kernels_of_a_worker_that_has_none(tiny_model, adapters):
    steps = AdapterSteps(tiny_model, recorder=(graphs := FakeGraphs(runs_at_capture=False)))
    _, before = steps.generate(PROMPTS, [0] * 4)
    steps.generate(PROMPTS, [1] * 4, [(1, steps.add(adapters[0]))])
    with mock.patch.object(Kernels, "add_low_rank", side_effect=AssertionError):
        _, after = steps.generate(PROMPTS, [0] * 4)
    plain, adapted, plain_again = (graphs.replayed[start : start + 3] for start in (0, 3, 6))
    assert torch.equal(before, after) and plain == plain_again and max(plain) < min(adapted)


@pytest.mark.parametrize("has_room", [True, False])
def test_the_first_adapter_leaves_running_requests_as_they_were(tiny_model, adapters, has_room):
    steps = AdapterSteps(tiny_model, recorder=(graphs := FakeGraphs()))
    graphs.has_room = lambda: has_room
    running, late = batches_for(PROMPTS[:2], [0, 0], 4), batches_for(PROMPTS[2:], [5, 0], 3, first_row=2)
    late[0].new_adapters = [(5, steps.add(adapters[0]))]
    results = steps.run([*running[:2], *late, *running[2:]])
    assert_logits_match_peft(
        tiny_model, adapters, [0, 0], PROMPTS[:2], *by_sequence(results[:2] + results[5:])
    )
    assert_logits_match_peft(tiny_model, adapters, [1, 0], PROMPTS[2:], *by_sequence(results[2:5]))
    assert (steps.runner.graph_steps, len(set(graphs.replayed))) == ((7, 4) if has_room else (4, 2))


def test_an_adapter_outlives_its_files(tiny_model, adapters, tmp_path):
    steps, folder = AdapterSteps(tiny_model), Path(shutil.copytree(adapters[0], tmp_path / "copy"))
    id = steps.add(folder)
    (folder / "adapter_model.safetensors").write_bytes(b"")
    recorded = steps.generate(PROMPTS[:1], [1], [(1, id)])
    assert_logits_match_peft(tiny_model, adapters, [1], PROMPTS[:1], *recorded)


@pytest.mark.parametrize("gib", [0, 0.00002])
def test_an_adapter_beyond_the_pool_is_refused_with_both_sizes_and_the_field(tiny_model, adapters, gib):
    named = f"adapter 'test': it takes 0.03 MiB .* pool has {gib * 1024:.2f} MiB.*loraPoolGib.* at least 0.01"
    with pytest.raises(OutOfMemory, match=named):
        AdapterSteps(tiny_model, lora_pool_gib=gib).add(adapters[0])
    with pytest.raises(OutOfMemory, match="loraPoolGib"):
        load_runner(tiny_model, adapters=adapters[:1], lora_pool_gib=gib)


def test_the_default_pool_takes_the_highest_rank_or_a_twentieth_of_the_kv(tiny_model, adapters, monkeypatch):
    assert load_runner(tiny_model).limits.adapter_bytes == 512 * BYTES_PER_RANK
    monkeypatch.setattr(memory, "memory_limit", lambda: 2 << 20)
    without, default, given = (
        load_runner(tiny_model, mem_fraction_static=1, **options)
        for options in ({"lora_pool_gib": 0}, {}, {"adapters": adapters})
    )
    assert 0.94 * without.limits.pages < default.limits.pages < 0.96 * without.limits.pages
    sizes = [given.adapter_store.add("test", source).size for source in adapters]
    assert default.limits.adapter_bytes < sum(sizes) == given.limits.adapter_bytes
    assert sizes[0] == 4 * BYTES_PER_RANK
