"""Tokenization in windows, so that the memory needed does not grow with the text.

The tokenizer takes some hundred bytes for each character, and cannot be interrupted. Neighbouring windows
overlap, and are joined only where both found the same tokens, so the ids are those of the whole text.
The first window is joined in the same way to a prefix that the token cache has.
"""

import re
from bisect import bisect_left
from itertools import takewhile
from typing import Any

from tokenizers import Tokenizer

from baton_runtime.api.cancellation import stop_if_abandoned
from baton_runtime.api.token_cache import CachedText, Overlap, TextCheckpoint
from baton_runtime.protocol.token_ids import packed

WINDOW = 1 << 16  # characters, like the next three
MARGIN = 512  # that a window reads past each of its seams
MAX_RUN = 1 << 18
MAX_CHARACTERS_PER_TOKEN = 32  # of the limit; prose has about 4

# How blanks or a repeated character are split can depend on both ends of the run, so no seam lies in one.
_SEAM = re.compile(r"(.)(?!\1)(?=\S)", re.DOTALL)


class TextTooCostly(Exception):
    """Its words say what the text has, that would cost too much to tokenize."""


def most_characters(limit: int) -> int:
    return max(MAX_CHARACTERS_PER_TOKEN * limit, MAX_RUN)


def encode(
    tokenizer: Tokenizer, text: str, limit: int, add_special_tokens: bool, cached: CachedText | None = None
) -> list[int] | None:
    """None once it is certain to have more tokens than `limit`. It goes on from `cached`, and adds to it."""
    stop_if_abandoned()
    if len(text) <= WINDOW and not cached:
        # Unlike `encode`, the batch form releases the interpreter.
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids
    # `taken` is how many of the window's first tokens belong to the one before.
    ids, window, taken = _first_window(tokenizer, text, cached)
    while window.seam < len(text):
        stop_if_abandoned()
        settled = window.first_from(window.seam)
        if len(ids) + window.first_from(window.seam - MARGIN) - taken > limit:
            return None
        if len(text) > (most := most_characters(limit)):
            raise TextTooCostly(f"{len(text):,} characters, and {most:,} are the most for {limit:,} tokens")
        following = _TokenizedWindow(
            tokenizer, text, window.lead_in(window.seam), _seam_after(text, window.seam + WINDOW)
        )
        if window.overlap_at(window.seam) == following.overlap_at(window.seam):
            _take(ids, window, taken, settled, cached)
            window, taken = following, following.first_from(window.seam)
        elif (size := window.seam - window.start) > MAX_RUN:
            raise _long_run()
        else:
            window = _TokenizedWindow(tokenizer, text, window.start, _seam_after(text, window.seam + size))
    _take(ids, window, taken, len(window.ids), cached)
    if not add_special_tokens:
        return ids
    before, after = _frame(tokenizer)
    return before + ids + after


class _TokenizedWindow:
    """The tokens of the text from `start` to a little past `seam`."""

    def __init__(self, tokenizer: Tokenizer, text: str, start: int, seam: int) -> None:
        self.text, self.start, self.seam = text, start, seam
        (encoding,) = tokenizer.encode_batch([text[start : seam + MARGIN]], add_special_tokens=False)
        self._encoding: Any = encoding  # its lookups give None only for what `add_special_tokens` adds
        self.ids: list[int] = self._encoding.ids

    def first_from(self, position: int) -> int:
        """The index of the first token that begins at this position in the text, or after it."""
        return bisect_left(range(len(self.ids)), (position - self.start,), key=self._encoding.token_to_chars)

    def overlap_at(self, seam: int) -> Overlap | None:
        first, end = self.first_from(seam), self.first_from(seam + MARGIN // 2)
        if first == end:
            return None
        return Overlap(self._position(first), self._position(end - 1), packed(self.ids[first:end]))

    def lead_in(self, seam: int) -> int:
        """Where the next window starts: at a word if one is near, since digits are grouped from there."""
        nearest = seam - MARGIN
        if index := self.first_from(nearest):
            first, _ = self._encoding.word_to_tokens(self._encoding.token_to_word(index - 1))
            for position in (self._position(first), self._position(index - 1)):
                if position > nearest - WINDOW // 2:
                    return position
        return nearest

    def _position(self, index: int) -> int:
        offset: int = self._encoding.token_to_chars(index)[0]
        return self.start + offset


def _first_window(
    tokenizer: Tokenizer, text: str, cached: CachedText | None
) -> tuple[list[int], _TokenizedWindow, int]:
    """The ids that are known, the window that follows them, and how many of its tokens they include."""
    if cached and (last := cached.last):
        window = _TokenizedWindow(tokenizer, text, last.lead_in, _seam_after(text, last.seam + WINDOW))
        if window.overlap_at(last.seam) == last.overlap:
            return cached.ids(), window, window.first_from(last.seam)
        cached.clear()
    return [], _TokenizedWindow(tokenizer, text, 0, _seam_after(text, WINDOW)), 0


def _take(ids: list[int], window: _TokenizedWindow, first: int, end: int, cached: CachedText | None) -> None:
    """Add these of the window's tokens to `ids`, and the checkpoints among them to `cached`."""
    shift = len(ids) - first
    ids += window.ids[first:end]
    while cached and (known := cached.next_end) and (latest := known - MARGIN) <= window.seam:
        checkpoint, earliest = None, latest - MARGIN // 2
        if earliest - MARGIN >= window.start and (found := _SEAM.search(window.text, earliest, latest)):
            seam = found.end()
            if (index := window.first_from(seam)) >= first and (overlap := window.overlap_at(seam)):
                own = packed(ids[cached.tokens : shift + index])
                checkpoint = TextCheckpoint(window.lead_in(seam), seam, overlap, cached.tokens, own)
        cached.add(checkpoint)


def _seam_after(text: str, position: int) -> int:
    if found := _SEAM.search(text, position, position + MAX_RUN + 2):
        return found.end()
    if len(text) > position + MAX_RUN:
        raise _long_run()
    return len(text)


def _long_run() -> TextTooCostly:
    return TextTooCostly(f"a run of more than {MAX_RUN:,} blanks or repeated characters")


def _frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that go before and after any text."""
    sample = tokenizer.encode("a 1")
    before = len(list(takewhile(bool, sample.special_tokens_mask)))
    after = sum(sample.special_tokens_mask) - before
    return sample.ids[:before], sample.ids[len(sample) - after :]
