"""Verification for requests with logits processors: one draft position after another.

Penalties and grammars are only ever given accepted tokens, so nothing is rolled back, and a rejected draft
costs no mask. llguidance's own rollback would not do: it refuses some grammars, and miscounts special tokens.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.sampling.logits_processors import LogitsProcessors, ProcessorStates
from baton_runtime.sampling.logprobs import ExtraOutputs
from baton_runtime.scheduler.output import NO_TOKEN


def verify_with_processors(
    processors: LogitsProcessors,
    processor_states: ProcessorStates,
    logits: Tensor,
    drafts: Tensor,
    ends: list[int],
    draw: Callable[[Tensor, int], Tensor],
    extras: ExtraOutputs,
) -> NDArray[np.int32]:
    """The tokens [depth + 1, sequences], with NO_TOKEN after a sequence's last. It waits for the device.

    logits: [sequences, depth + 1, vocabulary]; drafts: [sequences, depth]. `draw` samples at an offset from
    each sequence's start. A late mask ends its sequence's run of tokens, so a run may be empty.
    """
    runs = np.full((logits.shape[1], len(logits)), NO_TOKEN, np.int32)
    host_drafts = drafts.to("cpu", non_blocking=True)  # it is there once any later copy is
    for offset, run in enumerate(runs):
        if not processor_states:
            break
        batch = processors.next_batch(processor_states)
        if not offset:  # an error further on is found again by the next step, after these tokens are sent
            extras.add_errors(batch)
        own = logits[:, offset].clone(memory_format=torch.contiguous_format)
        tokens = draw(processors.apply(own, batch), offset)
        extras.add_logprobs(batch, own, tokens)
        processors.advance(batch, sampled := tokens.tolist())
        drafted = host_drafts[:, offset].tolist() if offset < host_drafts.shape[1] else None
        processor_states = {}
        for index, state in batch.ready.items():
            run[index] = sampled[index]
            if drafted and drafted[index] == sampled[index] and state.length <= ends[index]:
                processor_states[index] = state
    return runs
