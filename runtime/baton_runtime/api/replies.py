"""The JSON of answers, whole and as server-sent events."""

import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from msgspec.json import encode

from baton_runtime.api.errors import ApiError

DONE = b"data: [DONE]\n\n"


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int

    def as_json(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


def error_event(error: ApiError) -> bytes:
    """Ends a stream whose status is already sent. OpenAI's clients raise it."""
    return b"data: " + error.body() + b"\n\n" + DONE


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, include_usage: bool) -> None:
        self._head = {"id": self.id_prefix + uuid.uuid4().hex, "created": int(time.time()), "model": model}
        self._include_usage = include_usage
        # Events differ only in their text, so the rest is encoded once. The text is the last NUL in it.
        self._before, _, self._after = self._event(self._delta("\0"), None).rpartition(encode("\0"))

    @abstractmethod
    def _message(self, text: str) -> dict[str, Any]: ...

    @abstractmethod
    def _delta(self, text: str) -> dict[str, Any]: ...

    def whole(self, text: str, finish: str, usage: Usage) -> bytes:
        choices = [_choice(self._message(text), finish)]
        return encode(
            {**self._head, "object": self.whole_object, "choices": choices, "usage": usage.as_json()}
        )

    def opening(self) -> bytes:
        return b""

    def text(self, text: str) -> bytes:
        return self._before + encode(text) + self._after

    def closing(self, finish: str, usage: Usage) -> bytes:
        events = self._event(self._delta(""), finish)
        if self._include_usage:
            events += self._chunk([], usage.as_json())
        return events + DONE

    def _event(self, content: dict[str, Any], finish: str | None) -> bytes:
        return self._chunk([_choice(content, finish)], None)

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None) -> bytes:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return b"data: " + encode({**chunk, "usage": usage} if self._include_usage else chunk) + b"\n\n"


def _choice(content: dict[str, Any], finish: str | None) -> dict[str, Any]:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finish}


class CompletionReply(Reply):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _message(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _delta(self, text: str) -> dict[str, Any]:
        return {"text": text}


class ChatReply(Reply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening(self) -> bytes:
        return self._event({"delta": {"role": "assistant", "content": ""}}, None)

    def _message(self, text: str) -> dict[str, Any]:
        return {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _delta(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text} if text else {}}
