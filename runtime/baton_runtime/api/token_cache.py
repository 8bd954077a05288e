"""The token cache: the ids of recent texts, so that a text is tokenized only from where it is new."""

from array import array
from collections import OrderedDict
from hashlib import sha256
from itertools import takewhile
from threading import Lock
from typing import NamedTuple

STRIDE = 1024  # characters between two checkpoints
MAX_BYTES = 24 << 20  # about 3 million tokens
MAX_SEEN = 1 << 15  # some six for each text; 5 MiB
_ENTRY_BYTES = 700  # beside its ids


class Overlap(NamedTuple):
    """The tokens just after a seam. Two windows that agree on them can be joined there."""

    first_at: int  # positions in the text
    last_at: int
    ids: bytes


class TextCheckpoint(NamedTuple):
    """A place from which tokenizing can go on."""

    lead_in: int  # where the next window must start
    seam: int
    overlap: Overlap
    start: int  # the number of tokens before `ids`
    ids: bytes  # from the checkpoint before it up to `seam`


class TokenCache:
    """Safe to use from threads. It drops the checkpoints that were used longest ago."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.bytes = 0
        self._max_bytes = max_bytes
        self._entries: OrderedDict[bytes, TextCheckpoint | None] = OrderedDict()  # None: no seam there
        self._seen: OrderedDict[bytes, None] = OrderedDict()  # prefixes of 1, 2, 4, 8... strides
        self._lock = Lock()

    def of_text(self, scope: bytes, text: str) -> "CachedText | None":
        """None if it starts like no recent text. Checkpoints would then only make tokenizing slower.

        Texts share checkpoints only within a `scope`, or a request's speed would reveal another's text.
        """
        digest, keys = sha256(b"%d %s" % (len(scope), scope)), []
        for end in range(STRIDE, len(text) + 1, STRIDE):
            digest.update(text[end - STRIDE : end].encode(errors="surrogatepass"))
            keys.append(digest.digest())
        samples = [keys[(1 << power) - 1] for power in range(len(keys).bit_length())]
        with self._lock:
            is_known = len(samples) > 1 and samples[-2] in self._seen  # over a quarter of it
            for key in samples:
                self._seen[key] = None
                self._seen.move_to_end(key)
            while len(self._seen) > MAX_SEEN:
                self._seen.popitem(last=False)
            found = [self._entries[key] for key in takewhile(self._entries.__contains__, keys)]
        return CachedText(keys, found) if is_known else None

    def keep(self, text: "CachedText") -> None:
        """A text's first checkpoints count as used last, since the others are of no use without them."""
        entries = self._entries
        with self._lock:
            for key, checkpoint in reversed(list(zip(text.keys, text.checkpoints, strict=False))):
                if key in entries:
                    self.bytes -= _size(entries.pop(key))
                entries[key] = checkpoint
                self.bytes += _size(checkpoint)
            while self.bytes > self._max_bytes:
                self.bytes -= _size(entries.popitem(last=False)[1])


class CachedText:
    """One text's checkpoints. Number n depends only on its first `(n + 1) * STRIDE` characters."""

    def __init__(self, keys: list[bytes], found: list[TextCheckpoint | None]) -> None:
        self.keys = keys
        self.checkpoints: list[TextCheckpoint | None] = []
        self.last: TextCheckpoint | None = None
        self.tokens = 0  # before the seam of `last`
        for checkpoint in found:
            if checkpoint and checkpoint.start != self.tokens:  # it was made after other checkpoints
                break
            self.add(checkpoint)

    @property
    def next_end(self) -> int | None:
        """How much of the text the next checkpoint may depend on. None if the text has no further one."""
        count = len(self.checkpoints)
        return (count + 1) * STRIDE if count < len(self.keys) else None

    def add(self, checkpoint: TextCheckpoint | None) -> None:
        self.checkpoints.append(checkpoint)
        if checkpoint:
            self.last, self.tokens = checkpoint, self.tokens + len(checkpoint.ids) // 4

    def ids(self) -> list[int]:
        return array("I", b"".join(each.ids for each in self.checkpoints if each)).tolist()

    def clear(self) -> None:
        self.checkpoints, self.last, self.tokens = [], None, 0


def _size(checkpoint: TextCheckpoint | None) -> int:
    return _ENTRY_BYTES + (len(checkpoint.ids) + len(checkpoint.overlap.ids) if checkpoint else 0)
