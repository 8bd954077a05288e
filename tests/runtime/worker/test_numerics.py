"""What a worker's numerics cover, and what they leave out."""

import torch

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.loader.quantization import resolve_quantization
from baton_runtime.models.registry import read_config
from baton_runtime.options import EngineOptions
from baton_runtime.worker.numerics import numerics_of
from tests.support.fakes.worker import word_files
from tests.support.models.checkpoints import write_checkpoint
from tests.support.runners.in_process import load_runner
from tests.support.runners.speculation import drafting_for_itself


def numerics(model, **given):
    raw, options = Checkpoint(model, None).config, EngineOptions(**given)
    config = resolve_quantization(read_config(raw, options.context_length), options, torch.device("cpu"))
    return numerics_of(raw, config, word_files(), load_runner(model, max_total_tokens=256, **given))


def test_only_what_changes_the_bits_changes_them(tmp_path):
    model, other = (write_checkpoint(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    harmless = {"page_size": 4, "chunked_prefill_size": 7, "context_length": 100}
    assert numerics(model) == numerics(model, **harmless, **drafting_for_itself("STANDALONE", model))
    changes = {}, {"dtype": "bfloat16"}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}
    assert len({numerics(other), *(numerics(model, **change) for change in changes)}) == 5
