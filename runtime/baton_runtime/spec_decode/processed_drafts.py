"""Verifying the drafts of shaped requests: one place after another, each as a plain step would sample it.

Penalties and grammars are only ever given tokens that hold, so nothing is rolled back, and a draft that fails
costs no mask. llguidance's own rollback would not do: it refuses some grammars, and miscounts special tokens.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_runtime.sampling.logits_processors import LogitsProcessors, ProcessorState
from baton_runtime.sampling.logprobs import ExtraOutputs
from baton_runtime.scheduler.output import NO_TOKEN


def sample_in_turn(
    logits_processors: LogitsProcessors,
    due: dict[int, ProcessorState],
    logits: Tensor,
    drafts: Tensor,
    ends: list[int],
    draw: Callable[[Tensor, int], Tensor],
    readout: ExtraOutputs,
) -> NDArray[np.int32]:
    """The tokens [depth + 1, sequences], with NO_TOKEN after those that hold. It waits for the device.

    logits: [sequences, depth + 1, vocabulary]; drafts: [sequences, depth]. `draw` samples at a place.
    A mask that is late ends its sequence's run, so that the run may be empty.
    """
    runs = np.full((logits.shape[1], len(logits)), NO_TOKEN, np.int32)
    guesses = drafts.to("cpu", non_blocking=True)  # it is there once any later copy is
    for place, run in enumerate(runs):
        if not due:
            break
        turn = logits_processors.take_turn(due)
        if not place:  # an error further on is found again by the next step, after these tokens are sent
            readout.errors = turn.errors
        own = logits[:, place].clone(memory_format=torch.contiguous_format)
        tokens = draw(logits_processors.apply(own, turn), place)
        readout.outputs(turn, own, tokens)
        logits_processors.advance(turn, sampled := tokens.tolist())
        guessed = guesses[:, place].tolist() if place < guesses.shape[1] else None
        due = {}
        for index, shaped in turn.sampling.items():
            run[index] = sampled[index]
            if guessed and guessed[index] == sampled[index] and shaped.length <= ends[index]:
                due[index] = shaped
    return runs
