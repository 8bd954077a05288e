"""A token's logprob and its alternatives."""

import pytest
import torch

from baton_runtime.sampling.logprobs import ExtraOutputs


def score(logits, top):
    extras = ExtraOutputs()
    extras.add_prompt_logprobs(0, logits, [7] * len(logits), top, lambda same: same)
    return extras.collect()[0].prompt_logprobs


@pytest.mark.parametrize("top", [0, 1, 5, 20])
def test_of_equally_likely_alternatives_the_lowest_id_comes_first(top):
    logits = (torch.randn(9, 1001, generator=torch.Generator().manual_seed(0)) * 3).round().bfloat16()
    logits[0, 10:] = -torch.inf
    expected = logits.float().log_softmax(1).clamp(min=-9999)
    for row, own, exact in zip(logits, score(logits, top), expected, strict=True):
        likeliest = sorted(range(len(row)), key=lambda token: -row[token].item())[:top]
        assert [token for token, _ in own.top] == likeliest
        assert [own.logprob, *dict(own.top).values()] == pytest.approx(exact[[7, *likeliest]], abs=1e-5)
        assert own.rank == (row > row[7]).sum() + 1
