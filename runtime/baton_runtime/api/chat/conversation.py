"""A chat's messages and tools, as clients send them and as chat templates expect them."""

from itertools import groupby
from typing import Any, Literal

from msgspec import Struct

from baton_runtime.api.bodies import Picture
from baton_runtime.api.chat.templates import IMAGE_MARK
from baton_runtime.api.errors import invalid

Detail = Literal["auto", "low", "high", "original"]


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


class ImageUrl(Struct):
    url: str
    detail: Detail | None = None


class ContentPart(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | ImageUrl | None = None
    detail: Detail | None = None  # where /v1/responses has it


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
    reasoning: str | None = None  # vLLM's name for `reasoning_content`

    def __post_init__(self) -> None:
        if self.reasoning_content is None:
            self.reasoning_content = self.reasoning


def pictures_in(messages: list[ChatMessage]) -> list[Picture]:
    return [
        picture
        for index, message in enumerate(messages)
        for picture in pictures_among(message.content, "image_url", f"messages[{index}].content")
    ]


def pictures_among(content: str | list[ContentPart] | None, kind: str, where: str) -> list[Picture]:
    """The parts of type `kind`."""
    pictures = []
    for index, part in enumerate(content if isinstance(content, list) else ()):
        if part.type == kind:
            param, given = f"{where}[{index}].image_url", part.image_url
            if given is None:
                raise invalid(param, f"`{param}` is required", "missing_required_parameter")
            url, detail = (given, part.detail) if isinstance(given, str) else (given.url, given.detail)
            pictures.append(Picture(url, detail == "low", param))
    return pictures


def plain_messages(messages: list[ChatMessage], sees: bool = False) -> list[dict[str, Any]]:
    """Each content is a text. If the model `sees`, that has an `IMAGE_MARK` for each image."""
    return [_plain(message, f"messages[{index}]", sees) for index, message in enumerate(messages)]


def _plain(message: ChatMessage, where: str, sees: bool) -> dict[str, Any]:
    for name in ("function_call", "audio"):
        if getattr(message, name) is not None:
            raise invalid(f"{where}.{name}", f"`{where}.{name}` is not supported", "unsupported_parameter")
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid(f"{where}.content", f"`{where}.content` is required for the role {message.role}")
    if isinstance(content, list):
        texts = [_text(part, f"{where}.content[{index}]", sees) for index, part in enumerate(content)]
        runs = groupby(texts, lambda text: text == IMAGE_MARK)
        content = "".join(("" if are_images else "\n").join(run) for are_images, run in runs)
    # Few templates know OpenAI's newer name for the system role.
    role = "system" if message.role == "developer" else message.role
    plain: dict[str, Any] = {"role": role, "content": content or message.refusal or ""}
    for name in ("name", "reasoning_content", "tool_call_id"):
        if (value := getattr(message, name)) is not None:
            plain[name] = value
    if message.tool_calls:
        plain["tool_calls"] = list(map(_plain_call, message.tool_calls))
    return plain


def _text(part: ContentPart, where: str, sees: bool) -> str:
    if sees and part.type == "image_url":
        return IMAGE_MARK
    if part.type not in ("text", "refusal"):
        taken = "'text' and 'image_url'" if sees else "'text'"
        message = f"`{where}.type` is {part.type[:40]!r}, and this model takes only {taken}"
        raise invalid(f"{where}.type", message, "unsupported_value")
    text: str | None = getattr(part, part.type)
    if text is None:
        raise invalid(f"{where}.{part.type}", f"`{where}.{part.type}` is required")
    return text


def _plain_call(call: PastCall) -> dict[str, Any]:
    arguments = call.function.arguments or ""
    plain = {"type": "function", "function": {"name": call.function.name, "arguments": arguments}}
    return plain if call.id is None else {"id": call.id, **plain}
