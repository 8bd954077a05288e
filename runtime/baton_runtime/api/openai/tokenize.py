"""The `/tokenize` and `/detokenize` routes, which the router answers without a worker."""

from typing import Annotated, Any, ClassVar

from msgspec import Meta

from baton_runtime.api.bodies import ImageInput, RequestBody
from baton_runtime.api.chat.conversation import ChatMessage, ChatTool, image_inputs_in
from baton_runtime.api.endpoint import PrecomputedReply, RequestPlan, ServedModel
from baton_runtime.api.errors import invalid
from baton_runtime.api.images.prompt import expand_images
from baton_runtime.api.openai.chat import render_chat
from baton_runtime.api.openai.requests import ChatRequest, ChatToolChoice, Effort, ThinkingSwitch
from baton_runtime.api.openai.unsupported import TOKENIZE, UnsupportedFields

# Or the context's length, if that is more. Clients count tokens to learn that a text does not fit.
MAX_COUNTED_TOKENS = 250_000

# With a chat.
_SHARED = (
    "messages",
    "tools",
    "tool_choice",
    "reasoning_effort",
    "enable_thinking",
    "thinking",
    "chat_template_kwargs",
    "add_generation_prompt",
    "continue_final_message",
)


class TokenizeRequest(RequestBody, kw_only=True):
    unsupported: ClassVar[UnsupportedFields] = TOKENIZE

    prompt: str | None = None
    messages: Annotated[list[ChatMessage], Meta(min_length=1)] | None = None
    tools: list[ChatTool] | None = None
    tool_choice: ChatToolChoice | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking: bool | ThinkingSwitch | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None

    @property
    def grammar_field(self) -> str | None:
        return "tools" if self.tools else None

    @property
    def is_costly(self) -> bool:
        return self.messages is not None

    def image_inputs(self) -> list[ImageInput]:
        return image_inputs_in(self.messages or [])


class DetokenizeRequest(RequestBody, kw_only=True):
    tokens: list[int]
    skip_special_tokens: bool | None = None


def plan_tokenize(request: TokenizeRequest, served: ServedModel) -> RequestPlan:
    model, context_length = served.model, min(served.context_lengths)
    if request.messages and request.prompt is None:
        chat = ChatRequest(**{name: getattr(request, name) for name in _SHARED})
        param, text, special = "messages", render_chat(chat, model).prompt, bool(request.add_special_tokens)
    elif request.prompt is not None and not request.messages:
        param, text, special = "prompt", request.prompt, request.add_special_tokens is not False
    else:
        raise invalid("prompt", "one of `prompt` and `messages` is required, and not both")
    ids = counted_ids(text, request.messages or [], served, param, add_special_tokens=special)
    return RequestPlan(
        [], PrecomputedReply({"tokens": ids, "count": len(ids), "max_model_len": context_length})
    )


def counted_ids(
    text: str, messages: list[ChatMessage], served: ServedModel, param: str, *, add_special_tokens: bool
) -> list[int]:
    """The ids of a prompt that need not fit the context, with the images of `messages`."""
    limit = max(MAX_COUNTED_TOKENS, *served.context_lengths)

    def tokenize(text: str) -> list[int]:
        ids = served.model.encode(
            text, param, limit, add_special_tokens=add_special_tokens, scope=served.scope
        )
        if ids is None or len(ids) > limit:
            raise invalid(param, f"`{param}` has more than {limit:,} tokens; split it", "too_many_values")
        return ids

    return expand_images(text, messages, served, limit, tokenize)[0]


def plan_detokenize(request: DetokenizeRequest, served: ServedModel) -> RequestPlan:
    served.model.require_known(request.tokens, "tokens")
    text = served.model.decode(request.tokens, skip_special_tokens=bool(request.skip_special_tokens))
    return RequestPlan([], PrecomputedReply({"prompt": text}))
