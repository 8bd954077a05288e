"""Shaped requests for a model of so few tokens that even NGRAM often guesses the next."""

from contextlib import contextmanager
from unittest import mock

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton_runtime.protocol.messages import SamplingParams, TokenizerFiles
from baton_runtime.sampling import grammar

LETTERS, MARK, END = "abcdef", 6, 7
VOCAB = 8
FEATURES = {
    "repetition_penalty": {"repetition_penalty": 3.0},
    "presence_penalty": {"presence_penalty": 2.0},
    "frequency_penalty": {"frequency_penalty": 0.4},
    "logit_bias": {"logit_bias": ((1, 1.5), (2, -2.0))},
    "min_p": {"min_p": 0.6},
    "min_tokens": {"min_tokens": 15, "stop_token_ids": (0, 1, 2, 3)},
    "logprobs": {"top_logprobs": 3},
    # As in a tool call's, special tokens are named by id.
    "grammar": {"grammar": f"start: (/[a-d][c-f]{{2}}[^d]/ <[{MARK}]>){{4}}", "stop_token_ids": (END,)},
}
FEATURES["all"] = {key: value for each in FEATURES.values() for key, value in each.items()}


def orders_with(settings):
    """A greedy request and three sampled ones."""
    return [
        ([seed] * 3, [], SamplingParams(24 - seed, min(seed, 1.0), seed=seed, **settings))
        for seed in range(4)
    ]


def follow_grammars(engine):
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(LETTERS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<mark>", "<end>"])
    files = TokenizerFiles(tokenizer.to_str(), "{}", "{}", None, (END,))
    engine.logits_processors.grammars = grammar.Grammars(files, engine.limits)
    return engine


def follow_patiently(engine):
    """For a rank, whose process ends with the test."""
    grammar.PATIENCE_SECONDS = 60
    follow_grammars(engine)


@contextmanager
def masks_late_by_chance(rng):
    is_ready = grammar.Grammar.is_ready
    with (
        mock.patch.object(grammar.Grammar, "is_ready", lambda own: is_ready(own) and rng.random() < 0.6),
        mock.patch.object(grammar.Grammar, "is_late", lambda _: rng.random() < 0.5),
        mock.patch("baton_runtime.sampling.logits_processors.any_ready", lambda _: False),
    ):
        yield


def assert_alike(answers, expected):
    assert [(a.tokens, a.finish, a.failure) for a in answers] == [
        (a.tokens, a.finish, a.failure) for a in expected
    ]
    assert _numbers(answers) == pytest.approx(_numbers(expected), abs=1e-3)


def _numbers(answers):
    pairs = [pair for answer in answers for s in answer.scores for pair in ((-1, s.logprob), *s.top)]
    return [number for pair in pairs for number in pair]
