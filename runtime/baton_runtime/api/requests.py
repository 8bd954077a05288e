"""The bodies of `/v1/completions` and `/v1/chat/completions`. In every field, null means unset."""

import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from baton_runtime.api.errors import ApiError, invalid

MAX_BODY_BYTES = 16 << 20
# Decoding holds the interpreter, and costs time and memory by the value rather than by the byte.
MAX_STRINGS = 100_000
MAX_CONTAINERS = 50_000
MAX_VALUES = 1_200_000
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024

# Fields that would change the answer and are not implemented, with the values that ask for nothing.
Neutral = dict[str, tuple[object, ...]]
_UNSUPPORTED: Neutral = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "response_format": ({"type": "text"},),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "prompt_logprobs": (),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "json_schema": (),
    "regex": (),
}

StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]


class StreamOptions(Struct):
    include_usage: bool | None = None


class GenerationRequest(Struct, kw_only=True):
    unsupported: ClassVar[Neutral]

    model: str | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] | None = None
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOP_TOKENS)] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @property
    def stop_strings(self) -> list[str]:
        given = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return [string for string in given if string]

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)


class CompletionRequest(GenerationRequest):
    # `logprobs: 0` is not neutral here: it asks for those of the chosen tokens.
    unsupported: ClassVar[Neutral] = {**_UNSUPPORTED, "logprobs": (), "suffix": ("",)}

    prompt: str | list[int | str | list[int]]

    def single_prompt(self) -> str | list[int]:
        prompt = self.prompt
        if isinstance(prompt, str):
            return prompt
        if len(prompt) == 1 and not isinstance(prompt[0], int):
            return prompt[0]
        ids = [item for item in prompt if isinstance(item, int)]
        if len(ids) < len(prompt):
            message = f"`prompt` is a batch of {len(prompt)}, which is not supported; send one at a time"
            raise invalid("prompt", message, "unsupported_parameter")
        return ids


class ContentPart(Struct):
    type: str
    text: str | None = None


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None


class ChatRequest(GenerationRequest):
    unsupported: ClassVar[Neutral] = {
        **_UNSUPPORTED,
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "reasoning_effort": (),
        "web_search_options": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "chat_template": (),
    }

    messages: Annotated[list[ChatMessage], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] | None = None

    def conversation(self) -> list[dict[str, str]]:
        """The messages as chat templates expect them."""
        return [_plain(message, f"messages[{index}]") for index, message in enumerate(self.messages)]


def _plain(message: ChatMessage, where: str) -> dict[str, str]:
    if message.role == "tool" or message.tool_calls:
        raise invalid(where, f"`{where}` is part of a tool call, which is not supported", "unsupported_value")
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid(f"{where}.content", f"`{where}.content` is required for the role {message.role}")
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{where}.content[{index}]") for index, part in enumerate(content))
    # Few templates know OpenAI's newer name for the system role.
    plain = {"role": "system" if message.role == "developer" else message.role, "content": content or ""}
    return plain if message.name is None else {**plain, "name": message.name}


def _text(part: ContentPart, where: str) -> str:
    if part.type != "text":
        message = f"`{where}` has the type {part.type[:40]!r}, and only 'text' is supported"
        raise invalid(f"{where}.type", message, "unsupported_value")
    if part.text is None:
        raise invalid(f"{where}.text", f"`{where}.text` is required")
    return part.text


R = TypeVar("R", bound=GenerationRequest)


def parse(body: bytes, kind: type[R]) -> R:
    """Raises nothing but `ApiError`. The JSON decoder itself refuses NaN and lone surrogates."""
    _require_few_values(body)
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])
        for name in fields.keys() & kind.unsupported.keys():
            _require_neutral(name, msgspec.json.decode(fields[name]), kind.unsupported[name])
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError as error:
        raise _name_the_field(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise invalid(None, f"the body is not valid JSON in UTF-8: {error}", "invalid_json") from None
    except RecursionError:
        raise invalid(None, "the body is nested too deeply", "invalid_json") from None


def _require_few_values(body: bytes) -> None:
    """Counts with byte operations alone, before anything is built."""
    if len(body) <= MAX_CONTAINERS:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 2 * MAX_STRINGS:
        excess = f"{MAX_STRINGS:,} strings"
    elif (outside := b"".join(unescaped.split(b'"')[::2])).count(b",") > MAX_VALUES:
        excess = f"{MAX_VALUES:,} values"
    elif outside.count(b"[") + outside.count(b"{") > MAX_CONTAINERS:
        excess = f"{MAX_CONTAINERS:,} arrays and objects"
    else:
        return
    raise invalid(None, f"the body has more than {excess}", "too_many_values")


def _require_neutral(name: str, value: object, neutral: tuple[object, ...]) -> None:
    if value is not None and value not in neutral:
        choices = "".join(f" or set it to {msgspec.json.encode(choice).decode()}" for choice in neutral)
        raise invalid(name, f"`{name}` is not supported; leave it out{choices}", "unsupported_parameter")


def _name_the_field(complaint: str) -> ApiError:
    path = match[1] if (match := re.search(r" - at `\$\.(.+)`$", complaint)) else None
    if missing := re.match(r"Object missing required field `(\w+)`", complaint):
        param = f"{path}.{missing[1]}" if path else missing[1]
        return invalid(param, f"`{param}` is required", "missing_required_parameter")
    fault = complaint[: match.start() if match else None][:200]
    return invalid(path, f"`{path}` is invalid: {fault}" if path else f"the body is invalid: {fault}")
