"""The work of a step, against sums by hand for the tiny seeded shape."""

import pytest

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.models.registry import read_config
from benchmarks.floors import Work, floor_ms, step_work
from tests.support.models.checkpoints import write_checkpoint
from tests.support.models.families import write_family
from tests.support.models.hybrid import write_hybrid
from tests.support.runners.in_process import load_runner

MLP, ATTENTION, NORMS, HEAD = 3 * 64 * 96, 2 * 64 * 64 + 2 * 64 * 32, 2 * 64, 512 * 64
LAYER = MLP + ATTENTION + NORMS
PAIR = 2 * 4 * (16 + 16)  # the operations of a query with a key and its value, in four heads
TOKEN_KV = 4 * 2 * 2 * 16  # bytes in one layer


def work_of(model):
    runner = load_runner(model, dtype="float32", max_total_tokens=256)
    config = read_config(Checkpoint(str(model), None).config, None)
    return lambda *step: step_work(runner, config, *step)


def test_a_dense_step_reads_each_weight_once_and_each_sequences_kv(tmp_path):
    work = work_of(write_checkpoint(tmp_path, "Llama"))
    weights = 2 * LAYER + HEAD
    assert work(8, 100, 1) == (4 * weights + 8 * 100 * 2 * TOKEN_KV, 8 * (2 * weights + 2 * 100 * PAIR))
    assert work(1, 100, 100).operations == 2 * (101 * LAYER + HEAD) + (100 * 101 // 2 + 100) * PAIR


def test_a_step_reads_only_its_window_and_the_experts_that_its_tokens_choose(tmp_path):
    work = work_of(write_family(tmp_path, "mixtral"))  # two of four experts, and a window of 20
    assert work(1, 100, 1) == work(1, 20, 1)
    others = 2 * (ATTENTION + NORMS + 4 * 64) + HEAD
    for sequences, experts in ((1, 2), (2, 3), (64, 4)):
        kv = sequences * 20 * 2 * TOKEN_KV
        assert work(sequences, 100, 1).bytes == pytest.approx(4 * (others + 2 * experts * MLP) + kv)
    assert work(1, 100, 1).operations == 2 * (others + 2 * 2 * MLP) + 2 * 20 * PAIR


def test_only_the_attention_layers_of_a_hybrid_model_grow_with_the_context(tmp_path):
    work = work_of(write_hybrid(tmp_path))  # two of its four layers
    short, long = work(1, 10, 1), work(1, 11, 1)
    assert (long.bytes - short.bytes, long.operations - short.operations) == (2 * TOKEN_KV, 2 * PAIR)


def test_the_slower_of_memory_and_arithmetic_sets_the_floor():
    rates = Work(bytes=1000, operations=10_000)
    assert floor_ms(Work(2, 10), rates) == (2, "memory")
    assert floor_ms(Work(2, 30), rates) == (3, "arithmetic")
