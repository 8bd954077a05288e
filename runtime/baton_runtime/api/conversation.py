"""A chat's messages and tools, as clients send them and as chat templates expect them."""

from typing import Any, Literal

from msgspec import Struct

from baton_runtime.api.bodies import require_modest
from baton_runtime.api.errors import invalid


class Function(Struct):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class FunctionCall(Struct):
    name: str
    arguments: str | None = None


class PastCall(Struct):
    function: FunctionCall
    id: str | None = None
    type: Literal["function"] | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastCall] | None = None
    tool_call_id: str | None = None
    function_call: dict[str, Any] | None = None
    audio: dict[str, Any] | None = None


def plain_messages(messages: list[ChatMessage]) -> list[dict[str, Any]]:
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain(message: ChatMessage, where: str) -> dict[str, Any]:
    for name in ("function_call", "audio"):
        if getattr(message, name) is not None:
            raise invalid(f"{where}.{name}", f"`{where}.{name}` is not supported", "unsupported_parameter")
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid(f"{where}.content", f"`{where}.content` is required for the role {message.role}")
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    # Few templates know OpenAI's newer name for the system role.
    role = "system" if message.role == "developer" else message.role
    plain: dict[str, Any] = {"role": role, "content": content or message.refusal or ""}
    for name in ("name", "reasoning_content", "tool_call_id"):
        if (value := getattr(message, name)) is not None:
            plain[name] = value
    if message.tool_calls:
        calls = enumerate(message.tool_calls)
        plain["tool_calls"] = [_plain_call(call, f"{where}.tool_calls[{index}]") for index, call in calls]
    return plain


def _text(part: ContentPart, where: str) -> str:
    if part.type not in ("text", "refusal"):
        message = f"`{where}.type` is {part.type[:40]!r}, and only 'text' is supported"
        raise invalid(f"{where}.type", message, "unsupported_value")
    text: str | None = getattr(part, part.type)
    if text is None:
        raise invalid(f"{where}.{part.type}", f"`{where}.{part.type}` is required")
    return text


def _plain_call(call: PastCall, where: str) -> dict[str, Any]:
    arguments = call.function.arguments or ""
    require_modest(arguments.encode(), f"{where}.function.arguments")
    plain = {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
    return plain if call.id is None else {"id": call.id, **plain}
