"""Draws follow the distribution that transformers' logits warpers define."""

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from baton_runtime.kernels.reference import Kernels
from tests.support.kernels.sampling import sampling_rows

VOCAB, DRAWS = 24, 3000
LOGITS = 1.5 * torch.randn(VOCAB, generator=torch.Generator().manual_seed(0))


def warped(temperature, top_k, top_p):
    scores = LOGITS[None]
    for warper in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or VOCAB),
        TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    return scores[0].softmax(-1)


def draw(rows, positions):
    return Kernels().sample(LOGITS.expand(len(rows), -1), sampling_rows(rows), torch.tensor(positions))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "varied"),
    [
        ((1.0, 0, 1.0), "seed"),
        ((1.0, 0, 1.0), "position"),
        ((0.6, 0, 1.0), "seed"),
        ((2.0, 5, 1.0), "position"),
        ((1.0, 0, 0.7), "seed"),
        ((1.5, 10, 0.8), "position"),
    ],
)
def test_draws_follow_the_distribution_of_transformers(settings, varied):
    seeds, positions = (range(DRAWS), [9] * DRAWS) if varied == "seed" else ([9] * DRAWS, range(DRAWS))
    counts = draw([(*settings, seed) for seed in seeds], positions).bincount(minlength=VOCAB)
    chances = warped(*settings)
    assert not counts[chances == 0].any()
    deviation = (DRAWS * chances * (1 - chances)).sqrt()
    assert ((counts - DRAWS * chances).abs() <= 4 * deviation + 1).all()


@pytest.mark.parametrize("settings", [(0.0, 0, 1.0), (5.0, 1, 1.0), (5.0, 0, 0.0), (1e-6, 0, 1.0)])
def test_the_narrowest_settings_are_greedy(settings):
    assert draw([(*settings, seed) for seed in range(20)], range(20)).tolist() == [LOGITS.argmax()] * 20


def test_a_draw_depends_on_the_whole_seed_and_not_on_its_batch():
    rows = [(2.0, 0, 1.0, 7 + (high << 32)) for high in range(30)]
    together = draw(rows, [3] * 30).tolist()
    assert together == [draw([row], [3]).item() for row in rows]
    assert len(set(together)) > 5
