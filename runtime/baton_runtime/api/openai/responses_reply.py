"""The JSON of a response, whole and as server-sent events."""

import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from baton_runtime.api.endpoint import StreamingReply, TokenUsage
from baton_runtime.api.errors import ApiError
from baton_runtime.api.openai.choices import ChoiceDelta
from baton_runtime.api.openai.responses_request import ReasoningOptions, ResponseRequest
from baton_runtime.api.parsers import ArgumentsDelta, ContentDelta, OutputEvent, ReasoningDelta, ToolCallStart
from baton_runtime.protocol.messages import SamplingParams

# For each kind of item: the prefix of its id, and the stem of the events that carry its text.
_KINDS = {
    ReasoningDelta: ("rs", "response.reasoning_text"),
    ContentDelta: ("msg", "response.output_text"),
    ArgumentsDelta: ("fc", "response.function_call_arguments"),
}


@dataclass
class _OutputItem:
    kind: type[ReasoningDelta | ContentDelta | ArgumentsDelta]
    index: int
    name: str  # of a call's function
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    status: str = "in_progress"
    texts: list[str] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)

    @property
    def id(self) -> str:
        return f"{_KINDS[self.kind][0]}_{self.key}"

    def location(self) -> dict[str, Any]:
        location = {"item_id": self.id, "output_index": self.index}
        return location if self.kind is ArgumentsDelta else {**location, "content_index": 0}

    def part(self) -> dict[str, Any]:
        text = "".join(self.texts)
        if self.kind is ReasoningDelta:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": self.logprobs}

    def as_json(self) -> dict[str, Any]:
        head = {"id": self.id, "status": self.status}
        if self.kind is ArgumentsDelta:
            call = {"call_id": f"call_{self.key[:24]}", "name": self.name, "arguments": "".join(self.texts)}
            return {**head, "type": "function_call", **call}
        content = [] if self.status == "in_progress" else [self.part()]
        if self.kind is ReasoningDelta:
            return {**head, "type": "reasoning", "summary": [], "content": content}
        return {**head, "type": "message", "role": "assistant", "content": content}


class ResponseReply(StreamingReply):
    def __init__(self, model: str, request: ResponseRequest, params: SamplingParams) -> None:
        form = request.format
        if form.type == "json_schema":
            form = replace(form, name=form.name or "response")
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "instructions": request.instructions,
            "tools": Raw(encode(request.tools or [])),
            "tool_choice": request.tool_choice or "auto",
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "text": {"format": form},
            "reasoning": request.reasoning or ReasoningOptions(),
            "max_output_tokens": request.max_output_tokens,
            "temperature": params.temperature,
            "top_p": params.top_p,
            "top_logprobs": request.top_logprobs or 0,
            "metadata": request.metadata or {},
            "store": False,
            "background": False,
            "truncation": "disabled",
            **dict.fromkeys(("previous_response_id", "completed_at", "error", "incomplete_details", "usage")),
        }
        self._streams = bool(request.stream)
        self._items: list[_OutputItem] = []
        self._status = "in_progress"
        self._sequence = -1

    def whole(self, answers: list[ChoiceDelta], usage: TokenUsage) -> bytes:
        self.update(answers[0])
        return encode(self._ended(usage))

    def opening(self) -> bytes:
        kinds = ("response.created", "response.in_progress")
        return b"".join(self._event(kind, response=self._response()) for kind in kinds)

    def update(self, delta: ChoiceDelta) -> bytes:
        logprobs, chunks = delta.logprobs or [], []
        for event in delta.events:
            chunks.append(self._add(event, logprobs))
            logprobs = [] if isinstance(event, ContentDelta) else logprobs
        if delta.finish:
            self._status = "incomplete" if delta.finish == "length" else "completed"
            if not self._items:  # clients take the first item for granted
                chunks.append(self._begin(ContentDelta))
            self._items[-1].logprobs += logprobs
            chunks.append(self._end(self._status))
        return b"".join(chunks)

    def closing(self, usage: TokenUsage) -> bytes:
        return self._event(f"response.{self._status}", response=self._ended(usage))

    def failure(self, error: ApiError) -> bytes:
        """OpenAI describes the error's fields at the top of its event, and its clients raise on `error`."""
        problem = {"code": error.code, "message": error.message, "param": error.param}
        if self._items:
            self._items[-1].status = "incomplete"
        self._status = "failed"
        response = self._response(error={"code": "server_error", "message": error.message})
        return self._event("error", **problem, error=problem) + self._event(
            "response.failed", response=response
        )

    def _add(self, event: OutputEvent, logprobs: list[Any]) -> bytes:
        if isinstance(event, ToolCallStart):
            return self._begin(ArgumentsDelta, event.name)
        before = b"" if self._items and self._items[-1].kind is type(event) else self._begin(type(event))
        item, more = self._items[-1], {}
        item.texts.append(event.text)
        if item.kind is ContentDelta:
            item.logprobs += logprobs
            more = {"logprobs": logprobs}
        return before + self._event(
            f"{_KINDS[item.kind][1]}.delta", **item.location(), delta=event.text, **more
        )

    def _begin(self, kind: type[ReasoningDelta | ContentDelta | ArgumentsDelta], name: str = "") -> bytes:
        events = self._end("completed") if self._items else b""
        self._items.append(item := _OutputItem(kind, len(self._items), name))
        events += self._event("response.output_item.added", output_index=item.index, item=item.as_json())
        if kind is not ArgumentsDelta:
            events += self._event("response.content_part.added", **item.location(), part=item.part())
        return events

    def _end(self, status: str) -> bytes:
        item = self._items[-1]
        item.status, text, done = status, "".join(item.texts), f"{_KINDS[item.kind][1]}.done"
        if item.kind is ArgumentsDelta:
            events = self._event(done, **item.location(), name=item.name, arguments=text)
        else:
            more = {"logprobs": item.logprobs} if item.kind is ContentDelta else {}
            events = self._event(done, **item.location(), text=text, **more)
            events += self._event("response.content_part.done", **item.location(), part=item.part())
        return events + self._event("response.output_item.done", output_index=item.index, item=item.as_json())

    def _ended(self, usage: TokenUsage) -> dict[str, Any]:
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self._status == "incomplete":
            return self._response(usage=counts, incomplete_details={"reason": "max_output_tokens"})
        return self._response(usage=counts, completed_at=int(time.time()))

    def _response(self, **fields: object) -> dict[str, Any]:
        output = [item.as_json() for item in self._items]
        return {**self._head, "status": self._status, "output": output, **fields}

    def _event(self, kind: str, **fields: object) -> bytes:
        if not self._streams:
            return b""
        self._sequence += 1
        data = encode({"type": kind, "sequence_number": self._sequence, **fields})
        return b"event: %s\ndata: %s\n\n" % (kind.encode(), data)
