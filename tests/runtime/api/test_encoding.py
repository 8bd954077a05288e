"""Long texts get the tokenizer's own ids, for a bounded amount of work at a time."""

import random
from threading import Event

import pytest
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors

from baton_runtime.api import encoding, token_cache
from baton_runtime.api.cancellation import RequestAbandoned, client_left
from baton_runtime.api.errors import ApiError
from tests.support.api.plans import completion, plan
from tests.support.api.vocabularies import smol_model, tokenizer_of

UNITS = [
    " ",
    "\n",
    " \n",
    "-",
    "=-",
    "1",
    "12",
    "a",
    "ab ",
    "t5 ",
    "日本語",
    "🙂",
    "<s>",
    "<|im_end|>",
    "Hello, you. ",
]
# Llama 3's: digits go in threes, and blanks join a newline that follows them at any distance.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


@pytest.fixture
def windows(monkeypatch):
    """The size of each text that the tokenizer is given."""
    sizes = []

    class Measured(encoding._TokenizedWindow):
        def __init__(self, tokenizer, text, start, seam):
            sizes.append(seam - start)
            super().__init__(tokenizer, text, start, seam)

    monkeypatch.setattr(encoding, "_TokenizedWindow", Measured)
    return sizes


@pytest.fixture(params=["byte-level", "llama-3", "llama-2", "metaspace", "words"])
def tokenizer(request, monkeypatch):
    """With small windows."""
    family = request.param
    monkeypatch.setattr(encoding, "WINDOW", 512)
    monkeypatch.setattr(encoding, "MARGIN", 128)
    monkeypatch.setattr(token_cache, "STRIDE", 256)
    tokenizer = Tokenizer.from_str(tokenizer_of("byte-level" if family == "llama-3" else family).to_str())
    if family == "llama-3":
        steps = (
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    tokenizer.post_processor = processors.TemplateProcessing("x $A z", special_tokens=[("x", 1), ("z", 2)])
    return tokenizer


def awkward_text(rng, runs):
    return "".join(rng.choice(UNITS) * rng.choice([1, 2, 3, rng.randrange(700)]) for _ in range(runs))


def test_windows_join_to_the_ids_of_the_whole_text(tokenizer, windows):
    rng = random.Random(3)
    for _ in range(20):
        text = awkward_text(rng, 30)
        special = rng.random() < 0.5
        expected = tokenizer.encode(text, add_special_tokens=special).ids
        assert encoding.encode(tokenizer, text, len(expected) * 100, special) == expected
    assert len(windows) > 200


@pytest.mark.parametrize("window", [512, 1 << 16])
def test_a_text_that_goes_on_from_a_cached_prefix_gets_its_own_ids(tokenizer, window, monkeypatch):
    monkeypatch.setattr(encoding, "WINDOW", window)
    rng, cache, texts, resumed = random.Random(5), token_cache.TokenCache(100_000), [""], 0
    for _ in range(40):
        earlier = rng.choice(texts[-3:])
        texts.append(text := earlier[: rng.randint(len(earlier) // 2, len(earlier))] + awkward_text(rng, 5))
        cache.of_text(b"", text)
        special, cached = rng.random() < 0.5, cache.of_text(b"", text)
        if not cached:  # it is too short
            continue
        resumed += cached.tokens > 0
        ids = encoding.encode(tokenizer, text, 1 << 20, special, cached)
        assert ids == tokenizer.encode(text, add_special_tokens=special).ids
        cache.keep(cached)
        assert cache.bytes <= 100_000
    assert resumed > 15


def test_a_cached_prefix_is_dropped_if_the_new_text_changes_its_last_tokens(monkeypatch):
    """This tokenizer groups letters in threes from a word's end, as some do with digits."""
    tokenizer = Tokenizer.from_str(tokenizer_of("byte-level").to_str())
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[a-z]{1,3}(?=(?:[a-z]{3})*\b)"), "isolated")
    cache = token_cache.TokenCache()
    assert not cache.of_text(b"", "the" * 1400)
    for text in ("the" * 1400, "the" * 1400 + "n"):
        cached = cache.of_text(b"", text)
        assert bool(cached.tokens) == text.endswith("n")
        assert encoding.encode(tokenizer, text, 9999, False, cached) == tokenizer.encode(text).ids
        cache.keep(cached)


def test_only_the_same_scope_is_spared_a_prefix(windows):
    model, text = smol_model(), "Every turn repeats this. " * 1000
    for scope in b"a", b"b":
        sizes = []
        for ending in "One", "Two", "Three":
            windows.clear()
            ids = model.encode(text + ending, "", 9999, add_special_tokens=False, scope=scope)
            assert ids == tokenizer_of("byte-level").encode(text + ending).ids
            sizes.append(sum(windows))
        assert sizes[:2] == [0, len(text) + 3]  # the first needs no window
        assert 0 < sizes[2] < 2500


@pytest.mark.parametrize(
    ("unit", "complaint"),
    [
        ("hello ", "has 4,194,300 characters, and 1,048,576 are the most for 32,768 tokens"),
        (" ", "a run of more than 262,144 blanks"),
        (" \n", "a run of more than 262,144 blanks"),
        ("-", "a run of more than 262,144 blanks or repeated characters"),
        (" " * 999 + "x", "4,194,000 characters"),
    ],
    ids=["words", "blanks", "lines", "dashes", "broken blanks"],
)
def test_what_cannot_fit_is_refused_after_one_window_at_most(unit, complaint, windows):
    with pytest.raises(ApiError, match=complaint) as refusal:
        completion(smol_model(), [32768], prompt=unit * ((4 << 20) // len(unit)))
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")
    assert sum(windows) < 1.1 * encoding.WINDOW


def test_tokenizing_ends_once_the_limit_is_passed(windows):
    with pytest.raises(ApiError, match="more than 20000 tokens"):
        completion(smol_model(), [20000], prompt="hello " * 100_000)
    assert len(windows) == 2


def test_a_long_run_that_fits_is_served():
    text = "a" + " " * 100_000 + "b" + " c" * 2000
    planned = completion(smol_model(), [32768], prompt=text)
    assert planned.choices[0].prompt == tokenizer_of("byte-level").encode(text).ids


def test_tokenizing_ends_when_the_client_leaves(windows):
    class Leaving(Event):
        def is_set(self):
            return len(windows) == 2

    before = client_left.set(Leaving())
    try:
        with pytest.raises(RequestAbandoned):
            plan("/tokenize", smol_model(), prompt="hello " * 200_000)
    finally:
        client_left.reset(before)
    assert len(windows) == 2
