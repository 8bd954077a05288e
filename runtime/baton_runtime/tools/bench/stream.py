"""A reader of a streamed answer. It parses only the first and last events, so a token costs one append."""

from typing import Any

import msgspec

_TAIL_LINES = 16  # enough for the finish reason, the usage or an error, and [DONE]
_TRIM_BYTES = 1 << 16


class StreamError(Exception):
    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class _PromptTokenDetails(msgspec.Struct):
    cached_tokens: int | None = None


class ReportedUsage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptTokenDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _StreamChoice(msgspec.Struct):
    delta: dict[str, Any] | None = None
    finish_reason: str | None = None

    @property
    def is_output(self) -> bool:
        """A chat may announce its role before any token exists. A completion's token may have no text."""
        if self.delta is None or self.finish_reason:
            return True
        return any(value for name, value in self.delta.items() if name != "role")


class _StreamEvent(msgspec.Struct):
    choices: list[_StreamChoice] | None = None
    usage: ReportedUsage | None = None
    error: Any = None


_DONE = _StreamEvent()
_decode = msgspec.json.Decoder(_StreamEvent).decode


class TimedStream:
    def __init__(self) -> None:
        self._first_at: float | None = None
        self._last_at = 0.0
        self._tail = bytearray()
        self._parsed = 0  # bytes of the tail that were searched for the first token

    def feed(self, data: bytes, now: float) -> None:
        self._tail += data
        self._last_at = now
        if self._first_at is None:
            end = self._tail.rfind(b"\n") + 1
            events = _events(self._tail[self._parsed : end].split(b"\n"))
            self._parsed = end
            if any(choice.is_output for event in events for choice in event.choices or ()):
                self._first_at = now
        elif len(self._tail) > _TRIM_BYTES:
            self._tail = bytearray(b"\n").join(self._last_lines())

    def finish(self) -> tuple[float, float, ReportedUsage]:
        """When the first token came, when the last data came, and the server's counts."""
        events = _events(self._last_lines())
        if not events:
            raise StreamError("bad_stream", f"no server-sent events in {bytes(self._tail[:200])!r}")
        finished = any(choice.finish_reason for event in events for choice in event.choices or ())
        if not finished and events[-1] is not _DONE:
            raise StreamError("disconnected", "the stream ended with no finish reason and no [DONE]")
        if self._first_at is None:
            raise StreamError("bad_stream", "the stream held no output")
        for event in reversed(events):
            if event.usage:
                return self._first_at, self._last_at, event.usage
        raise StreamError(
            "no_usage", "the server ignores stream_options.include_usage, so tokens are unknown"
        )

    def _last_lines(self) -> list[bytearray]:
        return self._tail.rsplit(b"\n", _TAIL_LINES)[-_TAIL_LINES:]


def error_message(error: Any) -> str:
    """The message of an error in OpenAI's shape; other shapes are shown as they are."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return " ".join(str(error).split())[:300]


def _events(lines: list[bytearray]) -> list[_StreamEvent]:
    events = []
    for line in lines:
        if not line.startswith(b"data:") or not (data := line[5:].strip()):
            continue
        try:
            events.append(_DONE if data == b"[DONE]" else _decode(data))
        except (msgspec.DecodeError, ValueError) as error:
            raise StreamError("bad_stream", f"{error}, in {bytes(data[:200])!r}") from None
        if events[-1].error:
            raise StreamError("stream_error", error_message(events[-1].error))
    return events
