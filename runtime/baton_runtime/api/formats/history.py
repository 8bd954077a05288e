"""Tools, calls and results, put so that a chat template shows them all.

Templates differ in what they understand, and most pass over the rest in silence. So each is tried once on a
small conversation, and what it loses there is given to it as text.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from baton_runtime.api.bodies import require_modest
from baton_runtime.api.cancellation import stop_if_abandoned
from baton_runtime.api.errors import ApiError
from baton_runtime.api.formats.syntax import Syntax, dumps
from baton_runtime.api.formats.wanted import Tool

Message = dict[str, Any]
Render = Callable[[list[Message], list[dict[str, Any]] | None], str]
Quote = Callable[[Any], Any]  # keeps the control tokens in any JSON as text
RESULT, RESULT_END = "<tool_response>", "</tool_response>"

_QUESTION = {"role": "user", "content": "probe_question"}


def verbatim(value: Any) -> Any:
    return value


def _tried(render: Render, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
    try:
        return render(messages, [tool.described() for tool in tools] or None)
    except ApiError:
        return ""


def _round_trip(content: str, arguments: object) -> list[Message]:
    calls = [
        {"id": f"probecal{n}", "type": "function", "function": {"name": f"probe_{n}", "arguments": arguments}}
        for n in range(2)
    ]
    return [_QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}, *_RESULTS]


_RESULTS = [
    {"role": "tool", "tool_call_id": f"probecal{n}", "content": f"probe_result_{n}"} for n in range(2)
]


def _shows_calls(render: Render, arguments: object) -> bool:
    for content in ("", "probe_content"):
        text = _tried(render, _round_trip(content, arguments))
        # Text that is encoded again has backslashes, and an object printed by Python has single quotes.
        garbled = '\\"probe_key' in text or "'probe_key'" in text
        if garbled or not all(part in text for part in (content, "probe_0", "probe_1", "probe_value")):
            return False
    return True


class History:
    def __init__(self, render: Render, syntax: Syntax) -> None:
        self._syntax = syntax
        self.shows_tools = "probe_tool" in _tried(render, [_QUESTION], [Tool("probe_tool")])
        arguments = {"probe_key": "probe_value"}
        self._takes_objects = _shows_calls(render, arguments)
        self._takes_text = _shows_calls(render, dumps(arguments))
        if self._takes_objects or self._takes_text:
            trip = _round_trip("", arguments if self._takes_objects else dumps(arguments))
        else:
            trip = [_QUESTION, {"role": "assistant", "content": "probe_content"}, *_RESULTS]
        text = _tried(render, trip)
        self._shows_results = all(result["content"] in text for result in _RESULTS)
        self._must_alternate = not _tried(render, [_QUESTION, _QUESTION])
        system = {"role": "system", "content": "probe_system"}
        self._shows_system = "probe_system" in _tried(render, [system, _QUESTION])

    def prompt(self, render: Render, messages: list[Message], tools: Sequence[Tool], quote: Quote) -> str:
        tools = [Tool(*quote([tool.name, tool.description, tool.parameters])) for tool in tools]
        messages = [self._with_calls(message, quote) for message in messages]
        if not self._shows_results:
            messages = _results_from_user(messages, self._must_alternate)
        if tools and not self.shows_tools:
            return render(self._with_instructions(messages, tools), None)
        return render(messages, [tool.described() for tool in tools] or None)

    def _with_calls(self, message: Message, quote: Quote) -> Message:
        # Some templates ask only whether the key is there.
        plain = {key: value for key, value in message.items() if key != "tool_calls"}
        if not (calls := message.get("tool_calls")):
            return plain
        stop_if_abandoned()
        functions = [call["function"] for call in calls]
        # Their escapes may have hidden a control token.
        objects = [quote(_parsed(function["arguments"])) for function in functions]
        content = message.get("content") or ""
        if self._takes_objects or self._takes_text:
            given = objects if self._takes_objects else map(dumps, objects)
            calls = [
                {**call, "type": "function", "function": {**call["function"], "arguments": arguments}}
                for call, arguments in zip(calls, given, strict=True)
            ]
            return {**plain, "content": content, "tool_calls": calls}
        written = self._syntax.write([(f["name"], o) for f, o in zip(functions, objects, strict=True)])
        return {**plain, "content": content + self._syntax.lead * bool(content) + written}

    def _with_instructions(self, messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
        listing = "\n".join(dumps(tool.described()["function"]) for tool in tools)
        example = self._syntax.write([("function_name", {"parameter_name": "value"})])
        text = (
            f"You can call these functions, whose parameters are given as JSON Schema:\n{listing}\n\n"
            f"When you need one, write the call in exactly this form and wait for its result:\n{example}"
        )
        first, *rest = messages
        if first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{text}"}, *rest]
        if self._shows_system:
            return [{"role": "system", "content": text}, *messages]
        return [{**first, "content": f"{text}\n\n{first['content']}"}, *rest]


def _parsed(arguments: str) -> dict[str, Any]:
    """Templates need an object, and a model may have written anything, or have been cut off.

    An object that breaks off is closed there. Any other text becomes the value of its one key.
    """
    with suppress(ApiError, ValueError):
        require_modest(text := arguments.strip().encode() or b"{}")
        value = from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
        if value is None or isinstance(value, dict):
            return value or {}
    return {"arguments": arguments}


def _results_from_user(messages: list[Message], must_alternate: bool) -> list[Message]:
    """Results in a row become one message, and the user's next joins it if the roles must alternate."""
    changed: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        run = list(group)
        if role == "tool":
            results = (f"{RESULT}\n{message['content']}\n{RESULT_END}" for message in run)
            run = [{"role": "user", "content": "\n".join(results)}]
        elif role == "user" and must_alternate and changed and changed[-1]["role"] == "user":
            run[0] = {**run[0], "content": f"{changed.pop()['content']}\n\n{run[0]['content']}"}
        changed += run
    return changed
