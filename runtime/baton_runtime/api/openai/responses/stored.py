"""The stored form of a response. Later releases must read it: `tests/fixtures/stored_responses` pins it.

A response holds only its own turn, and names the one before it. What requests tend to repeat is in parts,
which a store keeps once: the instructions and tools, and the input, which many clients send whole each turn.
"""

from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import Raw, Struct, msgpack
from msgspec.json import decode, encode

from baton_runtime.api.errors import unavailable
from baton_runtime.api.openai.responses.request import InputItem
from baton_runtime.protocol.messages import AdapterVersion, RequestOutput

VERSION = 1  # it changes only when a new field with a default will not do
# Full groups are the same parts in every later turn. The items after the last one are a part each.
ITEMS_PER_PART = 16
MAX_ANCESTORS = 32  # so a conversation is read in a 32nd of the round trips
_SETTINGS = ("instructions", "tools")


class _Versioned(Struct):
    version: int


class ResponseSummary(Struct):
    """The fields of a response that the router reads."""

    status: str
    background: bool
    output: list[Raw]

    @property
    def is_running(self) -> bool:
        return self.status == "in_progress"


class StoredResponse(_Versioned):
    """In JSON. It is what a store calls the head."""

    response: Raw  # as the client got it, but for the `_SETTINGS`
    settings: str  # the digest of the part that has those
    input: list[str]  # the digests of the parts with its own input, each an array of items
    input_items: int
    input_bytes: int
    ancestors: list[str]  # the ids of the responses before it, the latest first

    def summary(self) -> ResponseSummary:
        return decode(self.response, type=ResponseSummary)

    def with_response(self, response: dict[str, Any]) -> bytes:
        own = Raw(encode({name: value for name, value in response.items() if name not in _SETTINGS}))
        fields = self.settings, self.input, self.input_items, self.input_bytes, self.ancestors
        return encode(StoredResponse(self.version, own, *fields))

    def as_json(self, settings: bytes) -> bytes:
        return b"%s,%s" % (settings[:-1], bytes(self.response)[1:])

    def locate_input(self, position: int) -> tuple[str, int]:
        """The digest of that item's part, and its index there."""
        group, index = divmod(position, ITEMS_PER_PART)
        if group < self.input_items // ITEMS_PER_PART:
            return self.input[group], index
        return self.input[group + index], 0


class StoredJob(_Versioned):
    """In MessagePack: all that a router needs to start a background response again."""

    id: str
    created_at: int
    body: bytes  # of a `ResolvedRequest`, with a seed
    request_id: str
    tenant: str
    traceparent: str = ""  # of the request that created it
    client: int = 0  # as in `FairShare`
    config_serial: int = 0  # of a live config that has the tenant


class LogEntry(Struct, omit_defaults=True):
    """In MessagePack: some of a background response's events, and the tokens that they were made from."""

    events: bytes
    output: RequestOutput | None = None
    fingerprint: str = ""  # of the workers, with the first output
    cached_tokens: int = 0  # likewise
    adapter: AdapterVersion | None = None  # likewise


class ResponseRecord(NamedTuple):
    head: bytes
    parts: dict[str, bytes]


def record_of(owner: str, response: dict[str, Any], items: list[Raw], ancestors: list[str]) -> ResponseRecord:
    """`items` are its own input. A digest covers the `owner`, so no two owners share a part."""
    parts: dict[str, bytes] = {}

    def add(value: object) -> str:
        digest = sha256(owner.encode())
        digest.update(part := encode(value))
        parts[name := digest.hexdigest()[:32]] = part
        return name

    grouped = len(items) - len(items) % ITEMS_PER_PART
    groups = [items[start : start + ITEMS_PER_PART] for start in range(0, grouped, ITEMS_PER_PART)]
    digests = [add(group) for group in (*groups, *([item] for item in items[grouped:]))]
    settings = add({name: response[name] for name in _SETTINGS})
    size = sum(map(len, items))
    stored = StoredResponse(VERSION, Raw(), settings, digests, len(items), size, ancestors[:MAX_ANCESTORS])
    return ResponseRecord(stored.with_response(response), parts)


def read_response(head: bytes) -> StoredResponse:
    _require_known(decode(head, type=_Versioned))
    return decode(head, type=StoredResponse)


def read_job(job: bytes) -> StoredJob:
    _require_known(msgpack.decode(job, type=_Versioned))
    return msgpack.decode(job, type=StoredJob)


def read_entry(entry: bytes) -> LogEntry:
    return msgpack.decode(entry, type=LogEntry)


def read_items(part: bytes) -> list[Raw]:
    return decode(part, type=list[Raw])


def as_input(output_item: Raw) -> Raw:
    """Without its logprobs, which can be many times its size."""
    return Raw(encode(decode(output_item, type=InputItem)))


def _require_known(stored: _Versioned) -> None:
    if stored.version > VERSION:
        fact = f"a later release stored this response in version {stored.version} of the format"
        raise unavailable(f"{fact}; try again when the routers' upgrade is complete", "store_unavailable")
