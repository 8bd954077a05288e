"""The `/v1/responses` route, which translates its request into a chat."""

import re
from typing import Literal, TypeVar

from baton_runtime.api.chat.conversation import (
    ChatMessage,
    ChatTool,
    ContentPart,
    FunctionCall,
    FunctionDefinition,
    MessageToolCall,
)
from baton_runtime.api.endpoint import RequestPlan, ServedModel
from baton_runtime.api.errors import ApiError, invalid
from baton_runtime.api.openai.chat import chat_choices
from baton_runtime.api.openai.requests import (
    AllowedTools,
    AllowedToolsChoice,
    ChatRequest,
    ChatToolChoice,
    NamedFunction,
    NamedSchema,
    NamedToolChoice,
    ResponseFormat,
)
from baton_runtime.api.openai.responses_reply import ResponseReply
from baton_runtime.api.openai.responses_request import (
    LOGPROBS,
    InputItem,
    ResponseRequest,
    ResponseTool,
    ResponseToolChoice,
)

T = TypeVar("T")

_SHARED = (
    *("temperature", "top_p", "top_k", "seed", "presence_penalty", "frequency_penalty", "ignore_eos"),
    *("top_logprobs", "parallel_tool_calls", "chat_template_kwargs", "enable_thinking"),
    *("cache_salt", "extra_key"),
)
_RENAMED = {
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format.json_schema.schema": "text.format.schema",
}
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


def plan_response(request: ResponseRequest, served: ServedModel) -> RequestPlan:
    conversation, form = _ChatFromItems(request, served.model.image_rules is not None), request.format
    chat = ChatRequest(
        messages=conversation.messages,
        tools=[_tool(tool, f"tools[{index}]") for index, tool in enumerate(request.tools or [])],
        tool_choice=_choice(request.tool_choice),
        response_format=ResponseFormat(form.type, NamedSchema(form.schema, form.strict)),
        reasoning_effort=request.reasoning.effort if request.reasoning else None,
        max_tokens=request.max_output_tokens,
        logprobs=LOGPROBS in (request.include or ()) or bool(request.top_logprobs),
        **{name: getattr(request, name) for name in _SHARED},
    )
    try:
        choices = chat_choices(chat, served)
    except ApiError as error:
        raise _in_own_terms(error, conversation.origins) from None
    return RequestPlan(choices, ResponseReply(served.name, request, choices[0].params))


class _ChatFromItems:
    """A turn of the assistant is several items, and one message of a chat."""

    def __init__(self, request: ResponseRequest, takes_images: bool) -> None:
        self._takes_images = takes_images
        self.messages: list[ChatMessage] = []
        self.origins: dict[str, str] = {}  # from a chat's name for a field to this route's
        if request.instructions:
            self.messages.append(ChatMessage("system", request.instructions))
        given = request.input
        for index, item in enumerate(
            [InputItem(role="user", content=given)] if isinstance(given, str) else given
        ):
            self._add(item, f"input[{index}]")
        if not self.messages:
            raise invalid("input", "`input` holds no message")

    def _add(self, item: InputItem, where: str) -> None:
        if item.type in (None, "message") and item.role == "user" and isinstance(item.content, list):
            parts = [self._part(part, n, f"{where}.content[{n}]") for n, part in enumerate(item.content)]
            self.messages.append(ChatMessage("user", parts))
        elif item.type in (None, "message"):
            role, content = _given(item.role, f"{where}.role"), _text(item.content, f"{where}.content")
            if role == "assistant":
                turn = self._turn()
                turn.content = _joined(turn.content, content)
            elif role != "user" and [message.role for message in self.messages[:2]] == ["system"]:
                # Many templates take only one system message.
                self.messages[0].content = _joined(self.messages[0].content, content)
            else:
                self.messages.append(ChatMessage("user" if role == "user" else "system", content))
        elif item.type == "reasoning":
            field = "content" if item.content else "summary"
            if thought := _text(getattr(item, field) or "", f"{where}.{field}"):
                turn = self._turn()
                turn.reasoning_content = _joined(turn.reasoning_content, thought)
        elif item.type == "function_call":
            turn, function = self._turn(), FunctionCall(_given(item.name, f"{where}.name"), item.arguments)
            turn.tool_calls = turn.tool_calls or []
            turn.tool_calls.append(MessageToolCall(function, _given(item.call_id, f"{where}.call_id")))
        elif item.type == "function_call_output":
            output, call = _text(item.output, f"{where}.output"), _given(item.call_id, f"{where}.call_id")
            self.messages.append(ChatMessage("tool", output, tool_call_id=call))
        else:
            raise _unsupported(
                where, item.type or "", "messages, function calls, their outputs and reasoning"
            )

    def _part(self, part: ContentPart, index: int, where: str) -> ContentPart:
        """Of the user's message that is about to be added."""
        if part.type != "input_image" or not self._takes_images:
            return ContentPart("text", _text_of(part, where))
        self.origins[f"messages[{len(self.messages)}].content[{index}].image_url"] = f"{where}.image_url"
        return ContentPart("image_url", image_url=part.image_url, detail=part.detail)

    def _turn(self) -> ChatMessage:
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(ChatMessage("assistant"))
        return self.messages[-1]


def _joined(earlier: object, text: str) -> str:
    return f"{earlier}\n\n{text}" if earlier else text


def _text(content: str | list[ContentPart] | None, where: str) -> str:
    if not isinstance(content, list):
        return _given(content, where)
    return "\n".join(_text_of(part, f"{where}[{index}]") for index, part in enumerate(content))


def _text_of(part: ContentPart, where: str) -> str:
    if part.type not in (*_TEXT_PARTS, "refusal"):
        raise _unsupported(where, part.type, "parts of text")
    field = "refusal" if part.type == "refusal" else "text"
    text: str = _given(getattr(part, field), f"{where}.{field}")
    return text


def _tool(tool: ResponseTool, where: str) -> ChatTool:
    if tool.type != "function":
        raise _unsupported(where, tool.type, "functions")
    name = _given(tool.name, f"{where}.name")
    return ChatTool("function", FunctionDefinition(name, tool.description, tool.parameters, tool.strict))


def _choice(choice: Literal["none", "auto", "required"] | ResponseToolChoice | None) -> ChatToolChoice | None:
    def named(one: ResponseToolChoice, where: str) -> NamedToolChoice:
        return NamedToolChoice(NamedFunction(_given(one.name, f"{where}.name")))

    if not isinstance(choice, ResponseToolChoice):
        return choice
    if choice.type == "function":
        return named(choice, "tool_choice")
    listed = enumerate(_given(choice.tools, "tool_choice.tools"))
    tools = [named(one, f"tool_choice.tools[{index}]") for index, one in listed]
    return AllowedToolsChoice(AllowedTools(_given(choice.mode, "tool_choice.mode"), tools))


def _given(value: T | None, param: str) -> T:
    if value is None:
        raise invalid(param, f"`{param}` is required", "missing_required_parameter")
    return value


def _unsupported(where: str, kind: str, supported: str) -> ApiError:
    message = f"`{where}.type` is {kind[:40]!r}, and only {supported} are supported"
    return invalid(f"{where}.type", message, "unsupported_value")


def _in_own_terms(error: ApiError, origins: dict[str, str]) -> ApiError:
    if not (param := error.param):
        return error
    own = origins.get(param) or _RENAMED.get(param) or re.sub("^messages.*", "input", param)
    own = own.replace("].function.", "].")
    return ApiError(error.status, error.code, error.message.replace(f"`{param}`", f"`{own}`"), param=own)
