"""The commands that a replica's leader sends to a rank's staging slots. None carries KV."""

from msgspec import Struct

from baton_runtime.protocol.worker_info import KVRegion, StagingEndpoint


class CopyCommand(Struct, tag=True):
    """`parts` of the positions [start, end), which count from the first of each cache group's `pages`.

    The one page of a state's group is its state slot, and the positions do not matter there.
    """

    slot: int
    parts: tuple[KVRegion, ...]
    pages: list[list[int]]
    start: int
    end: int


class Pack(CopyCommand):
    """From the pages into the slot."""


class Unpack(CopyCommand):
    """From the slot into the pages. If the parts' checksums are not these, the positions get zeros."""

    checksums: tuple[int, ...]


class Open(Struct, tag=True):
    """Get ready to read these ranks of another worker, which later commands call `remote`."""

    remote: int
    endpoints: dict[int, StagingEndpoint]


class Read(Struct, tag=True):
    """Fill the slot with these pieces. If one fails, the slot has new memory by the time of the result."""

    remote: int
    slot: int
    pieces: list[tuple[int, int, int]]  # the remote rank, and the offset and size in its staging memory


class Close(Struct, tag=True):
    """Let go of another worker's memory, once the reads under way have returned."""

    remote: int


class CommandResult(Struct, frozen=True):
    error: str | None = None  # only `Open`, `Read` and `Unpack` can fail
    quarantine_full: bool = False  # so much memory is in quarantine that the replica must restart
    checksums: tuple[int, ...] = ()  # of the parts of a `Pack`


Command = Pack | Unpack | Open | Read | Close
