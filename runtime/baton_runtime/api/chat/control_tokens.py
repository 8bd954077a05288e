"""Escaping of control tokens in messages, so that a user's `<|im_end|>` stays ordinary text.

Before a template sees the message, each gets `BREAK` after its first character. So neither the template nor
the tokenizer finds it. The tokenizer drops every `BREAK` only after it has picked out the added tokens.
"""

import re
import secrets
from collections.abc import Collection, Iterable
from typing import Any, TypeVar

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from baton_runtime.api.cancellation import stop_if_abandoned
from baton_runtime.api.errors import invalid

T = TypeVar("T")

# Digits pass through JSON, `repr` and changes of case. No text has these by chance, and to know them
# gains nothing. The one 1 keeps them from overlapping with the digits around.
BREAK = "1" + "".join(secrets.choice("23456789") for _ in range(16))
MAX_SPELLED = 250_000  # in one request
_SLICE = 1 << 16  # characters that are searched at once, since a search holds the interpreter
_BRACKETED = re.compile(r"<.+>|\[.+\]")


class ControlTokens:
    """A model's special tokens, and the other added tokens that give its prompts their structure.

    Those are the ones in `listed`, and the bracketed ones that `template` has. `written` are the markers
    that belong in the model's own answers.
    """

    def __init__(
        self, tokenizer: Tokenizer, template: str, listed: Collection[str], written: Collection[str]
    ) -> None:
        added = dict(sorted(tokenizer.get_added_tokens_decoder().items()))
        controls = {
            token: entry
            for token, entry in added.items()
            if entry.special
            or entry.content in listed
            or entry.content in written
            or (_BRACKETED.fullmatch(entry.content) and entry.content in template)
        }
        names = {entry.content for entry in controls.values() if len(entry.content) > 1}
        self.all, self.unwritten = _ControlTokenFinder(names), _ControlTokenFinder(names - set(written))
        self._original, self._strict = tokenizer, _strict_copy(tokenizer, added, controls)
        # Then a text can become a control token by being normalized.
        folds = any(entry.normalized for entry in controls.values())
        self.normalizer = tokenizer.normalizer if folds else None

    def tokenizer_for(self, text: str) -> Tokenizer:
        return self._strict if BREAK in text else self._original


class ControlTokenEscaper:
    """Breaks the control tokens in the parts of one request."""

    def __init__(self, controls: ControlTokens) -> None:
        self._controls, self._count = controls, 0

    def message(self, message: dict[str, Any]) -> dict[str, Any]:
        """A system message is the application's own. An assistant's may repeat what a user wrote."""
        content, controls = message["content"], self._controls
        if message["role"] != "system":
            finder = controls.unwritten if message["role"] == "assistant" else controls.all
            content = finder.with_end_broken(self._text(content, finder))
        return {key: content if key == "content" else self.data(value) for key, value in message.items()}

    def data(self, value: T) -> T:
        """Any JSON, with its keys."""
        escaped: Any = value
        if isinstance(value, str):
            escaped = self._text(value, self._controls.all)
        elif isinstance(value, dict):
            escaped = {self.data(key): self.data(item) for key, item in value.items()}
        elif isinstance(value, list):
            escaped = [self.data(item) for item in value]
        return escaped  # type: ignore[no-any-return]

    def _text(self, text: str, finder: "_ControlTokenFinder") -> str:
        if len(text) < 2:
            return text
        parts, done, normalizer = [], 0, self._controls.normalizer
        for start in range(0, len(text), _SLICE):
            stop_if_abandoned()
            part = text[start : start + _SLICE + finder.longest]
            positions = [
                start + found.end() for found in finder.starts.finditer(part) if found.start() < _SLICE
            ]
            if not positions and normalizer and finder.hides_in(part, normalizer):
                positions = [start + 1]  # any `BREAK` selects the tokenizer that matches before it normalizes
            self._count += len(positions)
            if self._count > MAX_SPELLED:
                message = f"the request's texts spell more than {MAX_SPELLED:,} control tokens"
                raise invalid("messages", message, "too_many_values")
            for position in positions:
                parts.append(text[done:position])
                done = position
        return BREAK.join([*parts, text[done:]]) if parts else text


class _ControlTokenFinder:
    def __init__(self, names: Collection[str]) -> None:
        self.longest = max(map(len, names), default=0)
        # It takes only a name's first character, so it also finds names that overlap.
        self.starts = re.compile(
            "|".join(f"{first}(?={_any_of(rests)})" for first, rests in _by_first(names).items()) or "(?!)"
        )
        self._beginnings = {name[:size] for name in names for size in range(1, len(name)) if name[0] in "<["}

    def hides_in(self, text: str, normalizer: normalizers.Normalizer) -> bool:
        encodable = text.encode(errors="replace").decode()  # the mark of an image is not
        return bool(self.starts.search(normalizer.normalize_str(encodable)))

    def with_end_broken(self, text: str) -> str:
        """A template may put two texts side by side, each with half of a name."""
        end = len(text.rstrip())
        if "<" not in (tail := text[max(end - self.longest, 0) : end]) and "[" not in tail:
            return text
        for start in range(end - 1, max(end - self.longest, -1), -1):
            if text[start:end] in self._beginnings:
                return text[: start + 1] + BREAK + text[start + 1 :]
        return text


def _by_first(names: Iterable[str]) -> dict[str, list[str]]:
    rests: dict[str, list[str]] = {}
    for name in names:
        rests.setdefault(re.escape(name[0]), []).append(name[1:])
    return rests


def _any_of(names: list[str]) -> str:
    """A pattern in the shape of a trie, which costs the same for thousands of names as for a few."""
    if "" in names:
        return ""
    if len(names) == 1:
        return re.escape(names[0])
    return f"(?:{'|'.join(first + _any_of(rests) for first, rests in _by_first(names).items())})"


def _strict_copy(
    tokenizer: Tokenizer, added: dict[int, AddedToken], controls: dict[int, AddedToken]
) -> Tokenizer:
    """Gives a control token only for its exact, unbroken name. It shares the vocabulary's memory."""
    strict = Tokenizer(tokenizer.model)
    steps = [step for step in (normalizers.Replace(BREAK, ""), tokenizer.normalizer) if step is not None]
    strict.normalizer = normalizers.Sequence(steps)
    splits = [] if tokenizer.pre_tokenizer is None else [tokenizer.pre_tokenizer]
    # Some vocabularies also reach a control token from its letters, unless these fall into two words.
    if reached := [entry.content for token, entry in controls.items() if _reaches(strict, entry, token)]:
        pattern = "|".join(f"{_literal(name[0])}(?={_literal(name[1:])})" for name in reached)
        splits.append(pre_tokenizers.Split(Regex(pattern), "merged_with_previous"))
    if splits:
        strict.pre_tokenizer = pre_tokenizers.Sequence(splits)
    if tokenizer.post_processor is not None:
        strict.post_processor = tokenizer.post_processor
    strict.encode_special_tokens = tokenizer.encode_special_tokens
    exact: dict[int, Any] = {
        token: entry.__getstate__() | {"normalized": False} for token, entry in controls.items()
    }
    strict.add_tokens(
        [AddedToken(**exact[token]) if token in exact else entry for token, entry in added.items()]
    )
    return strict


def _reaches(tokenizer: Tokenizer, entry: AddedToken, token: int) -> bool:
    model = tokenizer.model
    if model.token_to_id(entry.content) is None:
        return False
    try:
        return [piece.id for piece in model.tokenize(entry.content)] == [token]
    except Exception:  # a letter that it lacks, and no token for the unknown
        return False


def _literal(text: str) -> str:
    return "".join(f"\\x{{{ord(letter):x}}}" for letter in text)
