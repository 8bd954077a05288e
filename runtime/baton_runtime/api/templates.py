"""Chat templates, in the Jinja dialect that Hugging Face checkpoints are written for."""

import json
import time
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton_runtime.api.errors import ApiError, invalid

# The request decides these, so `chat_template_kwargs` may not.
_RESERVED = ("messages", "tools")
SLOW_SECONDS = 0.001


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


_sandbox = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_sandbox.filters["tojson"] = _to_json
_sandbox.globals["raise_exception"] = _raise_exception
_sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)


class ChatTemplate:
    """A template that is missing or broken fails only chat requests: completions need none."""

    def __init__(self, source: str | None, tokenizer_config: dict[str, Any]) -> None:
        self._template: jinja2.Template | None = None
        self.reads: set[str] = set()  # the variables that it looks at
        self._fault = "this model has no chat template"
        try:
            if source is not None:
                self._template = _sandbox.from_string(source)
                self.reads = {name.name for name in _sandbox.parse(source).find_all(Name)}
        except jinja2.TemplateSyntaxError as error:
            self._fault = f"this model's chat template does not compile (line {error.lineno}: {error})"
        self._variables: dict[str, Any] = {"documents": None, "add_generation_prompt": True}
        for name, value in tokenizer_config.items():
            token = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(token, str):
                self._variables[name] = token
        began = time.thread_time()
        with suppress(ApiError):
            self.render([{"role": "user", "content": "Hello."}], None, {})
        self.is_slow = time.thread_time() - began > SLOW_SECONDS  # even for the shortest chat

    def render(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None, kwargs: dict[str, Any]
    ) -> str:
        if self._template is None:
            advice = "use /v1/completions, or set the engine option chatTemplate"
            raise invalid("messages", f"{self._fault}; {advice}", "no_chat_template")
        for name in _RESERVED:
            if name in kwargs:
                raise invalid("chat_template_kwargs", f"`chat_template_kwargs` may not set `{name}`")
        try:
            return self._template.render({**self._variables, **kwargs, "messages": messages, "tools": tools})
        except Exception as error:  # a template is a program, and can raise anything
            message = f"the model's chat template refused these messages: {str(error)[:500]}"
            raise invalid("messages", message, "chat_template_error") from None
