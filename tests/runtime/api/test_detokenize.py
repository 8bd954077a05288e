"""Streamed text against the tokenizer's own decoding of the whole."""

import random

import pytest

from baton_runtime.api.detokenize import Detokenizer, StopStrings, TokenPieces
from tests.support.api.vocabularies import tokenizer_of

LETTERS = ["a", "b", " ", " ", "ab", "é", "日", "🙂", "👩‍👧", ".", "\n", "<s>"]


def stream(text: Detokenizer, tokens: list[int], rng: random.Random) -> list[str]:
    """Feed the tokens in random groups, of which the last may be empty."""
    cuts = sorted(rng.choices(range(len(tokens) + 1), k=rng.randint(0, len(tokens))))
    pieces = []
    for number, (start, end) in enumerate(zip([0, *cuts], [*cuts, len(tokens)], strict=True)):
        pieces.append(text.feed(tokens[start:end], last=number == len(cuts)))
        if text.stopped:
            break
    return pieces


def sentence(rng: random.Random) -> str:
    return "".join(rng.choices(LETTERS, k=rng.randint(1, 20)))


@pytest.mark.parametrize("family", ["byte-level", "words"])
def test_every_token_has_the_tokenizers_text(family):
    tokenizer = tokenizer_of(family)
    pieces = TokenPieces(tokenizer)
    for token in range(tokenizer.get_vocab_size() + 5):
        assert Detokenizer(pieces, [], [], continues=False).feed([token], True) == tokenizer.decode([token])


@pytest.mark.parametrize("family", ["byte-level", "words"])
def test_any_ids_in_any_grouping_give_the_tokenizers_text(family):
    tokenizer, rng = tokenizer_of(family), random.Random(0)
    pieces, size = TokenPieces(tokenizer), tokenizer.get_vocab_size()
    # Special tokens and single bytes come first in a vocabulary; added tokens and padding come last.
    ranges = [range(300), range(300), range(size), range(size - 3, size + 3)]
    for _ in range(2000):
        tokens = [rng.choice(rng.choice(ranges)) for _ in range(rng.randint(1, 12))]
        text = Detokenizer(pieces, [], [], continues=False)
        assert "".join(stream(text, tokens, rng)) == tokenizer.decode(tokens)
        assert text.tokens == len(tokens)


@pytest.mark.parametrize("family", ["byte-level", "llama-2", "gemma", "metaspace"])
def test_real_text_streams_without_a_broken_character(family):
    tokenizer, rng = tokenizer_of(family), random.Random(1)
    pieces = TokenPieces(tokenizer)
    for _ in range(1000):
        tokens = tokenizer.encode(sentence(rng)).ids
        text = "".join(stream(Detokenizer(pieces, [], [], continues=False), tokens, rng))
        assert text == tokenizer.decode(tokens)
        assert "\ufffd" not in text


@pytest.mark.parametrize("family", ["llama-2", "metaspace"])
def test_a_completion_keeps_the_space_that_joins_it_to_its_prompt(family):
    tokenizer = tokenizer_of(family)
    pieces, tokens = TokenPieces(tokenizer), tokenizer.encode("ab b").ids
    assert Detokenizer(pieces, [], [], continues=True).feed(tokens, True) == " ab b"
    assert Detokenizer(pieces, [], [], continues=False).feed(tokens, True) == "ab b"


@pytest.mark.parametrize("family", ["byte-level", "llama-2"])
def test_stop_strings_cut_at_the_first_token_that_completes_one_in_any_grouping(family):
    tokenizer, rng = tokenizer_of(family), random.Random(2)
    pieces, stopped = TokenPieces(tokenizer), 0
    for _ in range(2000):
        tokens = tokenizer.encode(sentence(rng)).ids
        stops = ["".join(rng.choices(LETTERS, k=rng.randint(1, 3))) for _ in range(rng.randint(1, 3))]
        plain, letters = Detokenizer(pieces, [], [], continues=False), []  # each with whether it is shown
        for count, token in enumerate(tokens, 1):  # noqa: B007
            letters += [(letter, True) for letter in plain.feed([token], False)]
            if token in pieces.hidden and any("<s>" in stop for stop in stops):
                letters += [(letter, False) for letter in "<s>"]
            spelled = "".join(letter for letter, _ in letters)
            if found := [spelled.index(stop) for stop in stops if stop in spelled]:
                del letters[min(found) :]
                break
        expected = "".join(letter for letter, shown in letters if shown)
        text = Detokenizer(pieces, stops, [], continues=False)
        assert "".join(stream(text, tokens, rng)) == expected
        assert (text.stopped, text.tokens) == (bool(found), count)
        stopped += text.stopped
    assert 200 < stopped < 1800


def test_only_what_may_become_a_stop_string_is_held_back():
    stops = StopStrings(["END"])
    assert [stops.feed(more) for more in ("an E", "N", "E", "ND and more")] == ["an ", "", "EN", ""]
    assert stops.found


@pytest.mark.parametrize("stops", [[], ["t6 never"]])
def test_a_stop_token_is_counted_but_not_spoken(stops):
    text = Detokenizer(TokenPieces(tokenizer_of("words")), stops, [7], continues=True)
    assert (text.feed([5, 6, 7], True), text.tokens) == ("t5 t6", 3)
