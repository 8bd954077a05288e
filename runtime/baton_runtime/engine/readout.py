"""What a step reports beside its tokens: log-probabilities and embeddings."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from baton_runtime.engine.devices import upload
from baton_runtime.engine.shaping import Turn
from baton_runtime.protocol import ALTERNATIVE, Score
from baton_runtime.scheduler.step import Note

BLOCK = 128  # positions whose logits exist at one time, however long the prompt
LOWEST = -9999.0  # as in OpenAI's API, since JSON has no infinity


class Readout:
    """Starts copies to the host. `notes` may be called once the step is over."""

    def __init__(self) -> None:
        self.errors: dict[int, str] = {}
        self._prompts: list[tuple[int, Callable[[], list[Score]]]] = []
        self._outputs: list[tuple[list[tuple[int, int]], Callable[[], list[Score]]]] = []
        self._embeddings: dict[int, Tensor] = {}

    def prompt(
        self, index: int, hidden: Tensor, targets: list[int], top: int, logits: Callable[[Tensor], Tensor]
    ) -> None:
        """hidden: [len(targets), hidden], the states that predict `targets`."""
        tokens = upload(np.array(targets), hidden.device)
        for states, following in zip(hidden.split(BLOCK), tokens.split(BLOCK), strict=True):
            self._prompts.append((index, _score(logits(states), following, top)))

    def outputs(self, turn: Turn, logits: Tensor, tokens: Tensor) -> None:
        """logits: [sequences, vocabulary]; tokens: [sequences]"""
        tops = [(i, top) for i, s in turn.sampling.items() if (top := s.params.top_logprobs) is not None]
        for start in range(0, len(tops), BLOCK):
            block = tops[start : start + BLOCK]
            rows = upload(np.array([index for index, _ in block]), logits.device)
            self._outputs.append((block, _score(logits[rows], tokens[rows], max(top for _, top in block))))

    def embedding(self, index: int, normed: Tensor) -> None:
        """normed: [hidden]"""
        self._embeddings[index] = normed.float().to("cpu", non_blocking=True)

    def notes(self) -> dict[int, Note]:
        notes: defaultdict[int, Note] = defaultdict(Note)
        for index, scores in self._prompts:
            notes[index].prompt_scores += scores()
        for block, scores in self._outputs:
            for (index, top), score in zip(block, scores(), strict=True):
                notes[index].scores.append(Score(score.logprob, score.packed[: top * ALTERNATIVE.size]))
        for index, embedding in self._embeddings.items():
            notes[index].embedding = embedding.numpy().astype("<f4").tobytes()
        for index, error in self.errors.items():
            notes[index].error = error
        return dict(notes)


def _score(logits: Tensor, tokens: Tensor, top: int) -> Callable[[], list[Score]]:
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    values, likeliest = logprobs.topk(min(top, logprobs.shape[1]))
    values = torch.cat([logprobs.gather(1, tokens[:, None].long()), values], 1).nan_to_num_(LOWEST)
    values, likeliest = (
        tensor.to("cpu", non_blocking=True) for tensor in (values.clamp_(min=LOWEST), likeliest)
    )
    return lambda: [
        Score(own, b"".join(map(ALTERNATIVE.pack, ids, others)))
        for (own, *others), ids in zip(values.tolist(), likeliest.tolist(), strict=True)
    ]
