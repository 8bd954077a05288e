"""Steps padded as for CUDA graphs, run without them: on the CPU, through the Triton attention kernels."""

import random

import pytest
import torch

from baton_runtime.engine.graphs import Ladder, Size
from baton_runtime.layers.attention.interface import AttentionShape, SplitAttention
from baton_runtime.layers.attention.triton import TritonDecode, TritonExtend
from baton_runtime.protocol import SamplingParams
from baton_runtime.scheduler.limits import Limits
from baton_runtime.scheduler.step import Result, Step
from tests.support.checkpoints import VOCAB, greedy
from tests.support.engines import generate, load_engine

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows compute on whatever memory held
@pytest.mark.parametrize(("page_size", "chunk", "running"), [(1, 20, 5), (1024, 7, 3)])
def test_padding_changes_no_token(tiny_model, page_size, chunk, running):
    options = {"page_size": page_size, "chunked_prefill_size": chunk, "max_running_requests": running}
    options["max_total_tokens"] = 4096
    engine = load_engine(tiny_model, DEVICE, dtype="float32", attention_backend="torch", **options)
    given = AttentionShape(4, 2, 16, page_size, running, chunk), torch.float32, engine.device
    engine.attention = SplitAttention(TritonExtend(*given), TritonDecode(*given))
    ladder, sizes = Ladder(engine.limits, 1, True, True), set()

    def launch(step):
        sizes.add(size := ladder.fit(step))
        tokens = engine._run(*engine._prepare(step, size), size.extends)[: len(step.rows)].tolist()
        return lambda: Result(tokens)

    engine.launch = launch
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCAB), k=length) for length in (1, 3, 17, 9)]
    assert generate(engine, prompts, SamplingParams(4)) == [greedy(tiny_model, p, 4) for p in prompts]
    assert {size.extends for size in sizes} == {False, True}


def test_a_step_takes_the_smallest_graph_that_holds_it_or_none():
    ladder = Ladder(Limits(VOCAB, 32768, 100, 16, 256, 0, 8192), 500_000_000, True, True)

    def fit(decodes, *counts):
        counts = [1] * decodes + list(counts)
        return ladder.fit(Step(list(range(len(counts))), counts, counts, [0] * sum(counts), decodes))

    assert [fit(1), fit(3), fit(256)] == [Size(1, 1, False), Size(4, 4, False), Size(256, 256, False)]
    assert [fit(0, 2), fit(63, 1024)] == [Size(16, 16, True), Size(1152, 256, True)]
    assert fit(0, 4096) is None  # long enough to hide its own launch
    assert fit(0, *[2] * 65) is None
