"""Tokenizers for the grammars of seeded models, and masks that are late when a test wants them to be."""

import random
from contextlib import ExitStack, contextmanager
from unittest import mock

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton_runtime.protocol.worker_info import TokenizerFiles
from baton_runtime.sampling import grammar

_UNTIL_UNDONE = ExitStack()


def tokenizer_of(alphabet, *special):
    """One token for each letter, and then the special ones, the last of which ends an answer."""
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return TokenizerFiles(tokenizer.to_str(), "{}", "{}", None, (len(alphabet) + len(special) - 1,))


def byte_tokenizer():
    return tokenizer_of(sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>")


def patient():
    """On a busy machine, any mask could be late."""
    return mock.patch.object(grammar, "PATIENCE_SECONDS", 60)


@contextmanager
def masks_late_by_chance(rng):
    is_ready = grammar.Grammar.is_ready
    with (
        patient(),
        mock.patch.object(grammar.Grammar, "is_ready", lambda own: is_ready(own) and rng.random() < 0.6),
        mock.patch.object(grammar.Grammar, "is_late", lambda _: rng.random() < 0.5),
        mock.patch("baton_runtime.sampling.logits_processors.any_ready", lambda _: False),
    ):
        yield


def time_masks(_, late):
    """In a rank's process, until the next call: masks are late by chance, or never."""
    _UNTIL_UNDONE.close()
    _UNTIL_UNDONE.enter_context(masks_late_by_chance(random.Random(0)) if late else patient())


def see_tokens_late(runner):
    """As on a GPU, where logits processors get a step's tokens only when the next step needs them."""
    runner.sampler.processors._tokens_arrive_late = True
    return runner
