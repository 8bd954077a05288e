"""What a step reports beside its tokens: log-probabilities, embeddings and failures."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from baton_runtime.engine.devices import upload
from baton_runtime.engine.shaping import Turn
from baton_runtime.non_finite import NON_FINITE
from baton_runtime.protocol import ALTERNATIVE, Failure, Score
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
        self._keys: tuple[Tensor, list[int]] | None = None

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

    def keys(self, stored: Tensor, counts: list[int]) -> None:
        """stored: [tokens, ...], the last layer's keys, which a NaN in any layer reaches.

        A NaN also spreads to the earlier positions of its chunk, which other prompts could find in the cache.
        """
        self._keys = stored.flatten(1).sum(1, dtype=torch.float32).to("cpu", non_blocking=True), counts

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
            notes[index].failure = Failure("grammar", error)
        for index in [*self._non_finite_keys(), *(i for i, note in notes.items() if not _is_finite(note))]:
            notes[index] = Note(failure=NON_FINITE)
        return dict(notes)

    def _non_finite_keys(self) -> set[int]:
        if not self._keys:
            return set()
        sums, counts = self._keys
        return set(np.arange(len(counts)).repeat(counts)[~np.isfinite(sums.numpy())].tolist())


def _is_finite(note: Note) -> bool:
    scored = all(math.isfinite(score.logprob) for score in (*note.scores, *note.prompt_scores))
    return scored and (not note.embedding or bool(np.isfinite(np.frombuffer(note.embedding, "<f4")).all()))


def _score(logits: Tensor, tokens: Tensor, top: int) -> Callable[[], list[Score]]:
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    values, likeliest = logprobs.topk(min(top, logprobs.shape[1]))
    values = torch.cat([logprobs.gather(1, tokens[:, None].long().relu()), values], 1)
    values, likeliest = (
        tensor.to("cpu", non_blocking=True) for tensor in (values.clamp_(min=LOWEST), likeliest)
    )
    return lambda: [
        Score(own, b"".join(map(ALTERNATIVE.pack, ids, others)))
        for (own, *others), ids in zip(values.tolist(), likeliest.tolist(), strict=True)
    ]
