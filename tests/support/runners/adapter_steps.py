"""Steps with adapters that a test describes itself, so that it chooses each slot and each eviction."""

from contextlib import contextmanager
from itertools import chain
from unittest import mock

import torch

from baton_runtime.sampling.sampler import Sampler
from baton_runtime.scheduler.output import LAST_SAMPLED, ScheduledBatch
from tests.support.runners.in_process import load_runner

ROWS, ROW_PAGES = 8, 8


def batches_for(prompts, slots, count, first_row=0):
    """A step that computes the prompts, and those that decode until each has `count` tokens."""
    rows, lengths = list(range(first_row, first_row + len(prompts))), [len(prompt) for prompt in prompts]
    pages = [(row, 0, 0, list(range(row * ROW_PAGES, (row + 1) * ROW_PAGES))) for row in rows]
    first = ScheduledBatch(rows, lengths, lengths, list(chain(*prompts)), new_pages=pages, adapted=any(slots))
    first.new_rows = list(zip(rows, slots, strict=True))
    ones, last = [1] * len(rows), [LAST_SAMPLED] * len(rows)
    ends = ([length + done for length in lengths] for done in range(1, count))
    return [first, *(ScheduledBatch(rows, each, ones, last, len(rows), adapted=any(slots)) for each in ends)]


class AdapterSteps:
    """A runner that has started without adapters. Its logits can be read, also after a graph."""

    def __init__(self, model, device="cpu", **options):
        self._latest = None
        with self._recording():
            sizes = {"max_running_requests": ROWS, "max_total_tokens": 1024, "context_length": 128}
            self.runner = load_runner(model, device, **sizes | options)

    def add(self, source):
        return self.runner.adapter_store.add("test", str(source)).id

    def run(self, batches):
        """Launches them all before it waits for any. Returns each one's tokens and logits."""
        with self._recording():
            launched = [
                (self.runner.execute_model(batch), self._latest[: len(batch.rows)].clone())
                for batch in batches
            ]
        return [(wait().tokens, logits.cpu()) for wait, logits in launched]

    def generate(self, prompts, slots, new_adapters=(), count=3):
        batches = batches_for(prompts, slots, count)
        batches[0].new_adapters = list(new_adapters)
        return by_sequence(self.run(batches))

    @contextmanager
    def _recording(self):
        sample = Sampler.sample

        def recording(sampler, hidden, arrays):  # CUDA graphs capture this copy too
            logits = sampler.logits(hidden)
            if self._latest is None:
                self._latest = torch.zeros(ROWS, logits.shape[1], device=logits.device)
            self._latest[: len(hidden)] = logits
            return sample(sampler, hidden, arrays)

        with mock.patch.object(Sampler, "sample", recording):
            yield


def by_sequence(steps):
    """Each sequence's output, and all their logits as [sequences, steps, vocabulary]."""
    tokens, logits = zip(*steps, strict=True)
    return [list(output) for output in zip(*tokens, strict=True)], torch.stack(logits, 1)
