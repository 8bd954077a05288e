"""The envelope that the responses of both completion routes share, whole and as server-sent events."""

import time
from abc import abstractmethod
from typing import Any, ClassVar

from msgspec import Raw
from msgspec.json import encode

from baton_runtime.api.endpoint import StreamingReply, TokenUsage
from baton_runtime.api.errors import ApiError
from baton_runtime.api.openai.choices import ChoiceDelta
from baton_runtime.api.random_ids import random_id

DONE = b"data: [DONE]\n\n"


class ChunkedReply(StreamingReply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: str, include_usage: bool) -> None:
        self.id = self.id_prefix + random_id()
        self._head = {"id": self.id, "created": int(time.time()), "model": model}
        self._include_usage = include_usage
        self._frames: dict[int, tuple[bytes, bytes]] = {}

    def set_system_fingerprint(self, value: str) -> None:
        self._head["system_fingerprint"] = value
        self._frames.clear()

    @abstractmethod
    def _answer(self, answer: ChoiceDelta) -> dict[str, Any]:
        """The fields of a whole choice that are the route's own."""

    @abstractmethod
    def _text(self, text: str) -> dict[str, Any]:
        """The same of a chunk that has only text."""

    def whole(self, answers: list[ChoiceDelta], usage: TokenUsage) -> bytes:
        # One at a time, since the encoder holds the interpreter.
        choices = [Raw(encode(_choice(one.index, self._answer(one), one.finish))) for one in answers]
        body = {**self._head, "object": self.whole_object, "choices": choices, "usage": usage.as_json()}
        return encode(body | self._beside_choices(answers[0]))

    def _beside_choices(self, first: ChoiceDelta) -> dict[str, Any]:
        """The fields at the top of a whole response that are the route's own."""
        return {}

    def closing(self, usage: TokenUsage) -> bytes:
        return (self._chunk([], usage.as_json()) if self._include_usage else b"") + DONE

    def failure(self, error: ApiError) -> bytes:
        """OpenAI's clients raise it."""
        return b"data: " + error.body() + b"\n\n" + DONE

    def _text_event(self, index: int, text: str) -> bytes:
        """Such events differ only in their text, so the rest is encoded once. The text is its last NUL."""
        if not (frame := self._frames.get(index)):
            before, _, after = self._event(index, self._text("\0")).rpartition(encode("\0"))
            frame = self._frames[index] = before, after
        return frame[0] + encode(text) + frame[1]

    def _event(self, index: int, content: dict[str, Any], finish: str | None = None, **beside: Any) -> bytes:
        return self._chunk([_choice(index, content, finish)], None, **beside)

    def _chunk(self, choices: list[dict[str, Any]], usage: dict[str, Any] | None, **beside: Any) -> bytes:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices, **beside}
        return b"data: " + encode({**chunk, "usage": usage} if self._include_usage else chunk) + b"\n\n"


def _choice(index: int, content: dict[str, Any], finish: str | None) -> dict[str, Any]:
    return {"index": index, "logprobs": None, **content, "finish_reason": finish}
