"""A chat's outline: digests of its parts, by which a router compares it with the turn before."""

from typing import NamedTuple

from msgspec.json import encode
from xxhash import xxh3_64_digest

from baton_runtime.api.openai.requests import ChatRequest

DIGEST_BYTES = 8


class ChatOutline(NamedTuple):
    tools: bytes
    options: bytes  # the other fields that the template sees
    messages: bytes  # a digest of each
    roles: list[str]

    @classmethod
    def of(cls, chat: ChatRequest) -> "ChatOutline":
        options = chat.chat_template_kwargs, chat.reasoning_effort, chat.enable_thinking, chat.thinking
        return cls(
            _digest(chat.tools),
            _digest(options),
            b"".join(map(_digest, chat.messages)),
            ["system" if message.role == "developer" else message.role for message in chat.messages],
        )


def _digest(value: object) -> bytes:
    return xxh3_64_digest(encode(value))
