"""Where a chat's prompt diverged from the turn before, which costs it the cache from there on."""

import itertools
from collections import OrderedDict
from typing import Literal, NamedTuple, cast

from msgspec import Struct
from xxhash import xxh3_64_digest

from baton_runtime.api.chat.outline import DIGEST_BYTES, ChatOutline
from baton_runtime.protocol.token_ids import packed

ChangedPart = Literal["tools", "system", "user", "assistant", "tool", "options", "template"]

MAX_ANCHORS = 16_384  # 5 MiB
MAX_TURN_BYTES = 8 << 20
TURN_BYTES = 500  # beside its messages' digests
SEARCHED_MESSAGES = 256  # from a chat's end
OPENING_TOKENS = 32  # at a prompt's end, which start the answer and need not be in the next turn


class Divergence(Struct, frozen=True):
    part: ChangedPart
    message: int | None = None  # its index, if the part is a message


class _LastTurn(NamedTuple):
    tools: bytes
    options: bytes
    messages: bytes
    tokens: int
    prompt: bytes  # a digest of so many tokens


class RecentConversations:
    """The last turn of each conversation that this router has served, as digests.

    A turn leaves an *anchor*: its last two messages, or its only one, not counting system messages. A later
    chat that has them anywhere is of that conversation, whatever has changed before them.
    """

    def __init__(self) -> None:
        self._anchors: OrderedDict[bytes, int] = OrderedDict()
        self._turns: OrderedDict[int, _LastTurn] = OrderedDict()  # by conversation
        self._bytes = 0
        self._numbers = itertools.count()

    def add(self, scope: bytes, outline: ChatOutline, prompt: list[int]) -> Divergence | None:
        """None if it starts a conversation or only extends one. It is compared only within its `scope`."""
        anchors = _anchors(scope, outline)
        if not anchors:
            return None
        known = (self._anchors.get(anchor, -1) for anchor in anchors)
        number = next((each for each in known if each in self._turns), -1)
        before, data = self._turns.get(number), packed(prompt)
        if before and outline.messages.startswith(before.messages):
            self._bytes -= _size(self._turns.pop(number))
        else:  # a branch is a conversation of its own, since the other may go on too
            number = next(self._numbers)
        tokens = max(len(prompt) - OPENING_TOKENS, 0)
        turn = _LastTurn(outline.tools, outline.options, outline.messages, tokens, _digest(data, tokens))
        self._turns[number], self._anchors[anchors[0]] = turn, number
        self._anchors.move_to_end(anchors[0])
        self._bytes += _size(turn)
        while self._bytes > MAX_TURN_BYTES:
            self._bytes -= _size(self._turns.popitem(last=False)[1])
        if len(self._anchors) > MAX_ANCHORS:
            self._anchors.popitem(last=False)
        return _compare(before, outline, data) if before else None


def _anchors(scope: bytes, outline: ChatOutline) -> list[bytes]:
    """The one that ends at each message, the last first."""
    first = max(len(outline.roles) - SEARCHED_MESSAGES, 0)
    spoken = [
        _message(outline.messages, n)
        for n, role in enumerate(outline.roles[first:], first)
        if role != "system"
    ]
    return [one + other + scope for one, other in itertools.pairwise([bytes(DIGEST_BYTES), *spoken])][::-1]


def _compare(before: _LastTurn, outline: ChatOutline, prompt: bytes) -> Divergence | None:
    old, new = before.messages, outline.messages
    if outline.tools != before.tools:
        return Divergence("tools")
    if not (new.startswith(old) or old.startswith(new)):
        index = next(n for n in itertools.count() if _message(old, n) != _message(new, n))
        return Divergence(cast(ChangedPart, outline.roles[index]), index)
    if len(new) < len(old) or _digest(prompt, before.tokens) == before.prompt:
        return None
    return Divergence("template" if outline.options == before.options else "options")


def _message(digests: bytes, index: int) -> bytes:
    return digests[index * DIGEST_BYTES : (index + 1) * DIGEST_BYTES]


def _digest(prompt: bytes, tokens: int) -> bytes:
    return xxh3_64_digest(memoryview(prompt)[: 4 * tokens])


def _size(turn: _LastTurn) -> int:
    return TURN_BYTES + len(turn.messages)
