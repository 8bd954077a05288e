"""A step's outputs beside its tokens: logprobs, embeddings and failures."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from baton_runtime.model_runner.devices import upload
from baton_runtime.protocol.messages import ALTERNATIVE, Failure, Logprob
from baton_runtime.protocol.non_finite import NON_FINITE
from baton_runtime.sampling.logits_processors import SamplingBatch
from baton_runtime.scheduler.output import ExtraOutput

LOGITS_BLOCK = 128  # positions whose logits exist at one time, however long the prompt
LOWEST = -9999.0  # as in OpenAI's API, since JSON has no infinity
# A GPU sums a row in an order that depends on its address, so rows are padded to a multiple of this.
ROW_ALIGNMENT = 16


class ExtraOutputs:
    """Starts copies to the host. `collect` may be called once the step is over."""

    def __init__(self) -> None:
        self._errors: dict[int, str] = {}
        self._prompts: list[tuple[int, Callable[[], list[Logprob]]]] = []
        self._outputs: list[tuple[list[tuple[int, int]], Callable[[], list[Logprob]]]] = []
        self._embeddings: dict[int, Tensor] = {}
        self._cached: tuple[Tensor, int, list[int]] | None = None

    def add_prompt_logprobs(
        self, index: int, hidden: Tensor, targets: list[int], top: int, logits: Callable[[Tensor], Tensor]
    ) -> None:
        """hidden: [len(targets), hidden], the states that predict `targets`."""
        tokens = upload(np.array(targets), hidden.device)
        for states, following in zip(hidden.split(LOGITS_BLOCK), tokens.split(LOGITS_BLOCK), strict=True):
            self._prompts.append((index, _score(logits(states), following, top, ranked=True)))

    def add_logprobs(self, batch: SamplingBatch, logits: Tensor, tokens: Tensor) -> None:
        """logits: [sequences, vocabulary]; tokens: [sequences]"""
        tops = [(i, top) for i, s in batch.ready.items() if (top := s.params.top_logprobs) is not None]
        for start in range(0, len(tops), LOGITS_BLOCK):
            block = tops[start : start + LOGITS_BLOCK]
            rows = upload(np.array([index for index, _ in block]), logits.device)
            self._outputs.append((block, _score(logits[rows], tokens[rows], max(top for _, top in block))))

    def add_errors(self, batch: SamplingBatch) -> None:
        self._errors |= {index: error for index, error in batch.deferred.items() if error}

    def add_embedding(self, index: int, normed: Tensor) -> None:
        """normed: [hidden]"""
        self._embeddings[index] = normed.float().to("cpu", non_blocking=True)

    def add_cached(self, stored: Tensor, first: int, counts: list[int]) -> None:
        """stored: the last layer's keys or states, `counts` rows for each sequence from the index `first` on.

        A NaN in any layer reaches them. It also spreads to the earlier positions of its chunk, which other
        prompts could find in the prefix cache.
        """
        sums = stored.flatten(1).sum(1, dtype=torch.float32).to("cpu", non_blocking=True)
        self._cached = sums, first, counts

    def collect(self) -> dict[int, ExtraOutput]:
        if not (self._prompts or self._outputs or self._embeddings or self._errors or self._cached):
            return {}
        extras: defaultdict[int, ExtraOutput] = defaultdict(ExtraOutput)
        for index, logprobs in self._prompts:
            extras[index].prompt_logprobs += logprobs()
        for block, logprobs in self._outputs:
            for (index, top), score in zip(block, logprobs(), strict=True):
                extras[index].logprobs.append(score.with_top(top))
        for index, embedding in self._embeddings.items():
            extras[index].embedding = embedding.numpy().astype("<f4").tobytes()
        for index, error in self._errors.items():
            extras[index].failure = Failure("grammar", error)
        for index in [
            *self._non_finite_cached(),
            *(i for i, extra in extras.items() if not _is_finite(extra)),
        ]:
            extras[index] = ExtraOutput(failure=NON_FINITE)
        return dict(extras)

    def _non_finite_cached(self) -> set[int]:
        if not self._cached:
            return set()
        sums, first, counts = self._cached
        return set(np.arange(first, first + len(counts)).repeat(counts)[~np.isfinite(sums.numpy())].tolist())


def _is_finite(extra: ExtraOutput) -> bool:
    scored = all(math.isfinite(score.logprob) for score in (*extra.logprobs, *extra.prompt_logprobs))
    return scored and (not extra.embedding or bool(np.isfinite(np.frombuffer(extra.embedding, "<f4")).all()))


def _score(logits: Tensor, tokens: Tensor, top: int, ranked: bool = False) -> Callable[[], list[Logprob]]:
    """A row's results do not depend on the other rows."""
    likeliest = _likeliest(logits, min(top, logits.shape[1]))
    if missing := -logits.shape[1] % ROW_ALIGNMENT:
        logits = F.pad(logits, (0, missing), value=-math.inf)
    logprobs = logits.log_softmax(1, dtype=torch.float32)
    values = logprobs.gather(1, likeliest)
    chosen = logprobs.gather(1, tokens[:, None].long().relu())
    # In place, so that it takes no more memory. float32 counts exactly up to 2**24.
    ranks = logprobs.gt_(chosen).sum(1, keepdim=True) + 1 if ranked else torch.zeros_like(chosen)
    values = torch.cat([chosen, ranks, values], 1)
    values, likeliest = (
        tensor.to("cpu", non_blocking=True) for tensor in (values.clamp_(min=LOWEST), likeliest)
    )
    return lambda: [
        Logprob(own, b"".join(map(ALTERNATIVE.pack, ids, others)), int(rank))
        for (own, rank, *others), ids in zip(values.tolist(), likeliest.tolist(), strict=True)
    ]


def _likeliest(logits: Tensor, top: int) -> Tensor:
    """[rows, top]: tokens, the likeliest first. Of equal ones the lowest id comes first, as in sampling.

    16-bit logits are often equal, and `topk` chooses among those by the number of rows.
    """
    if not top:
        return logits.new_empty(len(logits), 0, dtype=torch.long)
    vocab, least = logits.shape[1], logits.topk(top).values[:, -1:]
    keys = (logits >= least).int().add_(logits > least).mul_(vocab)
    tokens = keys.sub_(torch.arange(vocab, dtype=torch.int32, device=logits.device)).topk(top).indices
    return tokens.gather(1, logits.gather(1, tokens).argsort(dim=1, descending=True, stable=True))
