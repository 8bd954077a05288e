"""`/tokenize` and `/detokenize`, which the router answers alone."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta
from msgspec.json import encode

from baton_runtime.api.bodies import Body, Picture
from baton_runtime.api.chat.conversation import ChatMessage, Tool, pictures_in
from baton_runtime.api.endpoint import Plan, Reply, Served, Usage
from baton_runtime.api.errors import invalid
from baton_runtime.api.images.prompt import illustrate
from baton_runtime.api.openai.chat import chat_turn
from baton_runtime.api.openai.choices import Delta
from baton_runtime.api.openai.requests import ChatRequest, ChatToolChoice, Effort, ThinkingSwitch
from baton_runtime.api.openai.unsupported import TOKENIZE, Neutral

# Or the context's length, if that is more. Clients count tokens to learn that a text does not fit.
MAX_COUNTED_TOKENS = 250_000

# With a chat.
_SHARED = ("messages", "tools", "tool_choice", "reasoning_effort", "enable_thinking", "thinking")


class TokenizeRequest(Body, kw_only=True):
    unsupported: ClassVar[Neutral] = TOKENIZE

    prompt: str | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    tools: list[Tool] | None = None
    tool_choice: ChatToolChoice | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking: bool | ThinkingSwitch | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None

    @property
    def grammar_field(self) -> str | None:
        return "tools" if self.tools else None

    @property
    def is_costly(self) -> bool:
        return self.messages is not None

    def pictures(self) -> list[Picture]:
        return pictures_in(self.messages or [])


class DetokenizeRequest(Body, kw_only=True):
    tokens: list[int]
    skip_special_tokens: bool | None = None


def plan_tokenize(request: TokenizeRequest, served: Served) -> Plan:
    model, context_length = served.model, min(served.context_lengths)
    if request.messages and request.prompt is None:
        generation = {"add_generation_prompt": request.add_generation_prompt is not False}
        variables = generation | (request.chat_template_kwargs or {})
        chat = ChatRequest(
            chat_template_kwargs=variables, **{name: getattr(request, name) for name in _SHARED}
        )
        param, text, special = "messages", chat_turn(chat, model).prompt, bool(request.add_special_tokens)
    elif request.prompt is not None and not request.messages:
        param, text, special = "prompt", request.prompt, request.add_special_tokens is not False
    else:
        raise invalid("prompt", "one of `prompt` and `messages` is required, and not both")
    limit = max(MAX_COUNTED_TOKENS, *served.context_lengths)

    def tokenize(text: str) -> list[int]:
        ids = model.encode(text, param, limit, add_special_tokens=special)
        if ids is None or len(ids) > limit:
            raise invalid(param, f"`{param}` has more than {limit:,} tokens; split it", "too_many_values")
        return ids

    ids, _ = illustrate(text, request.messages or [], served, limit, tokenize)
    return Plan([], _Known({"tokens": ids, "count": len(ids), "max_model_len": context_length}))


def plan_detokenize(request: DetokenizeRequest, served: Served) -> Plan:
    served.model.require_known(request.tokens, "tokens")
    text = served.model.decode(request.tokens, skip_special_tokens=bool(request.skip_special_tokens))
    return Plan([], _Known({"prompt": text}))


class _Known(Reply):
    def __init__(self, value: object) -> None:
        self._body = encode(value)

    def whole(self, answers: list[Delta], usage: Usage) -> bytes:
        return self._body
