"""What each quantization does to a real model's perplexity, on a CPU.

Usage: python -m benchmarks.perplexity [--passages 8] [--length 256]

The text is the language reference that comes with Python. Weights are rounded to the nearest number, with no
calibration. A GPU rounds activations too, so each scheme that does is also run with that imitated.
"""

import argparse
import tempfile
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
from tokenizers import Tokenizer

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.kernels import onednn
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.messages import SamplingParams
from tests.support.kernels.quantized import RoundingKernels
from tests.support.models import quantizers
from tests.support.models.checkpoints import SMOLLM
from tests.support.runners.in_process import load_runner, serve

# The model's 576 inputs are no whole groups of 128.
BLOCKS = {"awq": 64}


class Rounding(RoundingKernels, onednn.OneDnnKernels):
    pass


def losses(model: object, passages: list[list[int]], **options: str) -> np.ndarray:
    runner = load_runner(model, context_length=2 * len(passages[0]), **options)
    answers = serve(runner, [(passage, [], SamplingParams(1, prompt_logprobs=0)) for passage in passages])
    return -np.array([score.logprob for answer in answers for score in answer.prompt_logprobs if score])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=256)
    flags, checkpoint = parser.parse_args(), Checkpoint(SMOLLM, None)
    source = checkpoint.weight_files()[0].parent
    tokenizer = Tokenizer.from_str(read_tokenizer_files(checkpoint, EngineOptions()).tokenizer)
    texts = (tokenizer.encode(" ".join(topics[name].split())).ids for name in sorted(topics))
    passages = [ids[: flags.length] for ids in texts if len(ids) >= flags.length][: flags.passages]
    unquantized = losses(source, passages)
    print(f"{SMOLLM} in float32: {np.exp(unquantized.mean()):.3f} over {len(unquantized)} tokens", flush=True)

    def report(name: str, model: object, **options: str) -> None:
        changes = losses(model, passages, **options) - unquantized
        mean, error = changes.mean(), changes.std() / len(changes) ** 0.5
        print(
            f"{name:42} {np.exp(unquantized.mean() + mean):.3f} {np.expm1(mean):+.1%} ± {error:.1%}",
            flush=True,
        )

    report("FP8 KV cache", source, kv_cache_dtype="fp8_e4m3")
    for form in quantizers.FORMATS:
        # The model has no experts, so the matrices whose inputs are whole groups stand in for them.
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(quantizers, "EXPERT", ".down_proj"):
            report(form, quantizers.write_quantized(source, folder, form, BLOCKS.get(form, 128)))
            if form != "awq":
                with mock.patch.object(onednn, "OneDnnKernels", Rounding):
                    report(f"{form}, with rounded activations", folder)


if __name__ == "__main__":
    main()
