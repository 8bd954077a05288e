"""The body of `/v1/responses`. Nothing is stored, so a request brings its whole conversation."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from baton_runtime.api.bodies import ImageInput
from baton_runtime.api.chat.conversation import ContentPart, image_inputs_among
from baton_runtime.api.openai.requests import Effort, Fraction, Penalty, WorkerRequest
from baton_runtime.api.openai.unsupported import RESPONSES, UnsupportedFields
from baton_runtime.protocol.messages import TopCount

LOGPROBS = "message.output_text.logprobs"


class InputItem(Struct):
    """A message, a function call, its output or reasoning. A message may leave out its `type`."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None


class ResponseTool(Struct):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ResponseToolChoice(Struct, omit_defaults=True):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ResponseToolChoice] | None" = None


class TextFormat(Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class TextOptions(Struct):
    format: TextFormat | None = None
    verbosity: Literal["medium"] | None = None


class ReasoningOptions(Struct):
    effort: Effort | None = None
    summary: Literal["auto"] | None = None  # the thinking comes whole


class ResponseRequest(WorkerRequest, kw_only=True):
    unsupported: ClassVar[UnsupportedFields] = RESPONSES

    input: str | Annotated[list[InputItem], Meta(min_length=1)]
    instructions: str | None = None
    tools: list[ResponseTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | ResponseToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    # The others ask for parts of items that never occur, or for reasoning, which comes as plain text.
    include: list[str] | None = None
    metadata: Annotated[dict[str, str], Meta(max_length=16)] | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Fraction | None = None
    top_logprobs: TopCount | None = None
    stream: bool | None = None
    # Not OpenAI's, and as in a chat.
    seed: int | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    ignore_eos: bool | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    @property
    def format(self) -> TextFormat:
        return (self.text and self.text.format) or TextFormat("text")

    @property
    def grammar_field(self) -> str | None:
        if self.format.type != "text":
            return "text.format"
        return "tools" if self.tools else None

    @property
    def is_costly(self) -> bool:
        return bool(self.chat_template_kwargs)

    def image_inputs(self) -> list[ImageInput]:
        return [
            image_input
            for index, item in enumerate(self.input if isinstance(self.input, list) else ())
            if item.role == "user"
            for image_input in image_inputs_among(item.content, "input_image", f"input[{index}].content")
        ]
