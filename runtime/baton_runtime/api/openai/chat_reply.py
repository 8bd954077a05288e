"""The JSON of a chat's response."""

import uuid
from itertools import groupby
from typing import Any

from baton_runtime.api.openai.choices import ChoiceDelta
from baton_runtime.api.openai.chunks import ChunkedReply
from baton_runtime.api.parsers import ArgumentsDelta, ContentDelta, OutputEvent, ReasoningDelta, ToolCallStart


class ChatReply(ChunkedReply):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, include_usage: bool, choices: int) -> None:
        super().__init__(model, include_usage)
        self._choices = choices

    def opening(self) -> bytes:
        """Every choice, in order: OpenAI's stream helper numbers them as they appear."""
        role = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self._event(index, role) for index in range(self._choices))

    def update(self, delta: ChoiceDelta) -> bytes:
        index, events, logprobs = delta.index, delta.events, delta.logprobs
        if len(events) == 1 and type(events[0]) is ContentDelta and not logprobs and not delta.finish:
            return self._text_event(index, events[0].text)
        chunks = []
        for part in _parts(events):
            content = {"delta": part}
            if logprobs and "content" in part:
                content["logprobs"], logprobs = _logprobs(logprobs), None
            chunks.append(self._event(index, content))
        if delta.finish:
            rest = _logprobs(logprobs) if logprobs else None
            chunks.append(self._event(index, {"delta": {}, "logprobs": rest}, delta.finish))
        return b"".join(chunks)

    def _answer(self, answer: ChoiceDelta) -> dict[str, Any]:
        texts, calls = {"content": ""}, []
        for part in _parts(answer.events):
            for call in part.pop("tool_calls", ()):
                del call["index"]
                calls.append(call)
            texts |= {name: texts.get(name, "") + text for name, text in part.items()}
        message: dict[str, Any] = {"role": "assistant", **texts, "refusal": None}
        if calls:
            message |= {"content": texts["content"] or None, "tool_calls": calls}
        return {
            "message": message,
            "logprobs": None if answer.logprobs is None else _logprobs(answer.logprobs),
        }

    def _text(self, text: str) -> dict[str, Any]:
        return {"delta": {"content": text}}


def _parts(events: list[OutputEvent]) -> list[dict[str, Any]]:
    """The `delta` objects of chunks. Arguments that come with their call's name are in the same one."""
    parts: list[dict[str, Any]] = []
    function: dict[str, str] | None = None
    for kind, group in groupby(events, type):
        run: list[Any] = list(group)
        if kind is ToolCallStart:
            for call in run:
                function = {"name": call.name, "arguments": ""}
                head = {"index": call.index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                parts.append({"tool_calls": [{**head, "function": function}]})
            continue
        text = "".join(event.text for event in run)
        if kind is not ArgumentsDelta:
            parts.append({"reasoning_content" if kind is ReasoningDelta else "content": text})
        elif function:
            function["arguments"] += text
        else:
            parts.append({"tool_calls": [{"index": run[0].index, "function": {"arguments": text}}]})
    return parts


def _logprobs(entries: list[Any]) -> dict[str, Any]:
    return {"content": entries, "refusal": None}
