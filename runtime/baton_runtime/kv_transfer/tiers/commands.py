"""The commands that a leader sends to its ranks for the host cache and the store. None carries KV."""

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec import Struct, json

from baton_runtime.protocol.worker_info import KVRegion

SLOT_FORMAT = 1  # it changes with the order of the bytes in a slot, or the meaning of a page's hash

# As `Rpc.call_all`: the ranks, the command, the type of a rank's answer, and what gets all the answers.
CallRanks = Callable[[Sequence[int], Struct, Any, Callable[[list[Any]], None]], None]


class SlotPlan(NamedTuple):
    """One pool of the host cache. It is the same on all ranks of a replica."""

    slots: int  # the most that it may have
    segment_slots: int  # it grows by so many at a time
    slot_bytes: int  # on the rank where a slot is largest

    def segment(self, number: int) -> range:
        return range(number * self.segment_slots, min(self.slots, (number + 1) * self.segment_slots))

    def slots_in(self, size: int) -> int:
        """How many fit in so many bytes, but at least one."""
        return max(1, size // max(1, self.slot_bytes))


class HostPlan(NamedTuple):
    pages: SlotPlan
    states: SlotPlan
    is_eager: bool = False  # it takes all its memory soon after the start, and not only when it needs it

    def of(self, is_state: bool) -> SlotPlan:
        return self.states if is_state else self.pages


class AddSegment(Struct):
    """The answer is for how many seconds that may have held up the steps, or None if memory is short."""

    is_state: bool
    number: int


class DropSegments(Struct):
    """Those of them that the rank has. There is no answer but None."""

    is_state: bool
    numbers: list[int]


class CheckMemory(Struct):
    """The answer is how many bytes the rank should give back."""


class CopySlots(Struct):
    """Between the device's pages or state slots and the host's slots. The answer is the seconds it took."""

    is_state: bool
    on_device: list[int]
    on_host: list[int]
    to_device: bool


class Stored(IntEnum):
    """What the store has under a name."""

    NOTHING = 0
    WHOLE = 1
    WITHOUT_DRAFTS = 2  # a page that lacks the drafter's KV
    DAMAGED = 3  # it is not what a worker of this service wrote under that name


class LookUpStored(Struct):
    """This and the next two answer with one `Stored` byte for each name, or None if the store is down.

    A lookup only tells WHOLE from NOTHING.
    """

    names: list[bytes]


class ReadStored(Struct):
    is_state: bool
    names: list[bytes]
    on_host: list[int]


class WriteStored(Struct):
    """The answer has WHOLE for what it wrote, and NOTHING for what was there. DAMAGED was not taken."""

    is_state: bool
    names: list[bytes]
    on_host: list[int]
    kinds: bytes  # a `Stored` for each


TierCommand = AddSegment | DropSegments | CheckMemory | CopySlots | LookUpStored | ReadStored | WriteStored


def store_namespace(
    fingerprint: str, weight_hash: str, page_size: int, ranks: Iterable[tuple[KVRegion, ...]]
) -> str:
    """Equal for ranks whose slots have the same bytes under the same name."""
    layouts = sorted({json.encode(regions) for regions in ranks})
    return sha256(json.encode([SLOT_FORMAT, fingerprint, weight_hash, page_size, layouts])).hexdigest()


def stored_name(group: int, page_hash: bytes) -> bytes:
    return group.to_bytes() + page_hash
