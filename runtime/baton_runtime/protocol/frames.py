"""Every message that a connection carries, and its encoding as a frame."""

import msgspec

from baton_runtime.protocol.handoff import (
    AnnounceRanks,
    ConfirmLease,
    HandoffRefused,
    KVChunk,
    LeaseHeld,
    PrefillRequest,
    PrefixRequest,
    ReleaseHandoff,
    RenewLeases,
)
from baton_runtime.protocol.messages import (
    VERSION,
    Abort,
    AdapterDemand,
    GenerateRequest,
    Goodbye,
    Heartbeat,
    Hello,
    Join,
    LoadReport,
    OutputBatch,
    Probe,
    RpcCall,
    RpcReply,
    SetAdapters,
    Subscribe,
)

Message = (
    Hello | Heartbeat | Goodbye
    | Subscribe | LoadReport | GenerateRequest | Abort | OutputBatch | Probe | SetAdapters | AdapterDemand
    | PrefillRequest | KVChunk | ConfirmLease | LeaseHeld | RenewLeases | ReleaseHandoff | HandoffRefused
    | AnnounceRanks | PrefixRequest
    | Join | RpcCall | RpcReply
)  # fmt: skip


class Frame(msgspec.Struct, array_like=True):
    version: int
    sender: str  # its incarnation
    body: msgspec.Raw


_encode = msgspec.msgpack.Encoder().encode
_frames = msgspec.msgpack.Decoder(Frame)
_messages: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


class BadFrame(ValueError):
    pass


def encode(sender: str, message: Message) -> bytes:
    return _encode((VERSION, sender, message))


def decode(data: bytes) -> tuple[str, Message]:
    """The sender's incarnation and its message. Raises nothing but `BadFrame`."""
    try:
        frame = _frames.decode(data)
        if frame.version != VERSION:
            raise BadFrame(f"the peer speaks protocol version {frame.version}, and this process {VERSION}")
        return frame.sender, _messages.decode(frame.body)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadFrame(f"malformed frame: {str(error)[:200]!r}") from None
