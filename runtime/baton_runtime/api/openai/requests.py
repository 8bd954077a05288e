"""The bodies of `/v1/completions` and `/v1/chat/completions`."""

from hashlib import sha256
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_runtime.api.bodies import ImageInput, RequestBody
from baton_runtime.api.chat.conversation import ChatMessage, ChatTool, image_inputs_in
from baton_runtime.api.openai.structured_outputs import StructuralTag, StructuredOutputs
from baton_runtime.api.openai.unsupported import CHATS, COMPLETIONS, UnsupportedFields
from baton_runtime.protocol.messages import TopCount, WorkerFeature

MAX_N = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_BIASES = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARACTERS = 128
MAX_SALT_CHARACTERS = 1024
MAX_PRIORITY = 2**63 - 1

StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
BadWord = Annotated[str, Meta(min_length=1, max_length=MAX_BAD_WORD_CHARACTERS)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
Salt = Annotated[str, Meta(max_length=MAX_SALT_CHARACTERS)]
Priority = Annotated[int, Meta(ge=-MAX_PRIORITY - 1, le=MAX_PRIORITY)]
UserName = str | int
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# A text, a list of token ids, or a list of either.
Prompts = str | list[int | str | list[int]]


def is_batch(given: Prompts) -> bool:
    return isinstance(given, list) and len(given) > 1 and not isinstance(given[0], int)


def starts_with_id(given: Prompts) -> bool:
    return isinstance(given, list) and bool(given) and isinstance(given[0], int)


class StreamOptions(Struct):
    include_usage: bool | None = None


class NamedSchema(Struct):
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseFormat(StructuralTag):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None


class WorkerRequest(RequestBody, kw_only=True):
    """One whose prompts a worker computes, and may cache."""

    cache_salt: Salt | None = None
    extra_key: Salt | None = None  # SGLang's
    priority: Priority | None = None  # vLLM's
    user: UserName | None = None
    safety_identifier: UserName | None = None  # OpenAI's successor to `user`
    prompt_cache_key: UserName | None = None

    @property
    def queue_priority(self) -> int:
        return self.priority or 0

    @property
    def end_user(self) -> str:
        return str(self.safety_identifier or self.user or "")

    @property
    def routing_key(self) -> bytes:
        return sha256(str(self.prompt_cache_key).encode()).digest() if self.prompt_cache_key else b""

    @property
    def salt_digest(self) -> bytes:
        """Empty without a salt. No text holds the byte between the two."""
        salts = [salt.encode() for salt in (self.cache_salt, self.extra_key) if salt]
        return sha256(b"\xff".join(salts)).digest() if salts else b""

    @property
    def worker_features(self) -> tuple[WorkerFeature, ...]:
        return ("cache_salt",) if self.cache_salt or self.extra_key else ()


class GenerationRequest(WorkerRequest, kw_only=True):
    # Whether a `max_tokens` that the context has no room for is lowered, rather than refused.
    lowers_max_tokens: ClassVar[bool] = False

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_N)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Fraction | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: RepetitionPenalty | None = None
    logit_bias: Annotated[dict[int, Bias], Meta(max_length=MAX_BIASES)] | None = None
    bad_words: Annotated[list[BadWord], Meta(max_length=MAX_BAD_WORDS)] | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    response_format: ResponseFormat | None = None
    regex: str | None = None
    structured_outputs: StructuredOutputs | None = None
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def grammar_field(self) -> str | None:
        if self.regex is not None:
            return "regex"
        if self.structured_outputs and self.structured_outputs.kinds:
            return "structured_outputs"
        return "response_format" if self.response_format and self.response_format.type != "text" else None

    @property
    def is_costly(self) -> bool:
        return (self.n or 1) > 1 or bool(self.bad_words)

    @property
    def worker_features(self) -> tuple[WorkerFeature, ...]:
        features = super().worker_features
        if self.bad_words:
            features += ("bad_words",)
        return features if self.prompt_logprobs is None else (*features, "prompt_logprobs")

    @property
    def output_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class CompletionRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[UnsupportedFields] = COMPLETIONS

    prompt: Prompts
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    echo: bool | None = None
    logprobs: TopCount | None = None
    add_special_tokens: bool | None = None

    @property
    def is_costly(self) -> bool:
        return is_batch(self.prompt) or super().is_costly

    @property
    def has_text(self) -> bool:
        return bool(self.echo) or not starts_with_id(self.prompt)


class NamedFunction(Struct):
    name: str


class NamedToolChoice(Struct, tag="function"):
    function: NamedFunction


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedToolChoice]


class AllowedToolsChoice(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


class ThinkingSwitch(Struct):
    type: Literal["enabled", "disabled"]


ChatToolChoice = Literal["none", "auto", "required"] | NamedToolChoice | AllowedToolsChoice


class ChatRequest(GenerationRequest, kw_only=True):
    unsupported: ClassVar[UnsupportedFields] = CHATS

    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopCount | None = None
    tools: list[ChatTool] | None = None
    tool_choice: ChatToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    enable_thinking: bool | None = None
    thinking: bool | ThinkingSwitch | None = None  # as the clients of DeepSeek and GLM say it
    include_reasoning: bool | None = None
    separate_reasoning: bool | None = None

    @property
    def grammar_field(self) -> str | None:
        return super().grammar_field or ("tools" if self.tools else None)

    @property
    def is_costly(self) -> bool:
        return bool(self.chat_template_kwargs) or super().is_costly

    def image_inputs(self) -> list[ImageInput]:
        return image_inputs_in(self.messages)
