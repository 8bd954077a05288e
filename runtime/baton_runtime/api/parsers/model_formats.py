"""A model's reasoning and tool-call formats, and their use for one chat."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenizers import Tokenizer

from baton_runtime.api.errors import invalid
from baton_runtime.api.parsers.constraints import OutputConstraints
from baton_runtime.api.parsers.grammar import OutputGrammar
from baton_runtime.api.parsers.harmony import HarmonyGrammar, HarmonyParser
from baton_runtime.api.parsers.history import Escape, HistoryRenderer, Render, verbatim
from baton_runtime.api.parsers.known_formats import (
    REASONING_FORMATS,
    THINK_TAGS,
    call_format_named,
    format_names,
)
from baton_runtime.api.parsers.streaming import StreamingParser
from baton_runtime.api.parsers.tool_format import TemplateMessage
from baton_runtime.protocol.worker_info import TokenizerFiles


@dataclass(frozen=True)
class RenderedChat:
    prompt: str
    grammar: str | None
    kept_tokens: frozenset[int]
    make_parser: Callable[[], StreamingParser]
    may_reason: bool
    reasoning_end: str  # the marker


class ModelFormats:
    """A model that has no format of tool calls is taught Hermes's in its prompt."""

    def __init__(self, files: TokenizerFiles, tokenizer: Tokenizer, render: Render) -> None:
        entries = tokenizer.get_added_tokens_decoder()
        added = {entry.content: token for token, entry in entries.items()}
        template = files.chat_template or ""
        self.tool_format, self.reasoning_format = format_names(
            files.tool_call_parser, files.reasoning_parser, template, added
        )
        self._call_format = call_format_named(self.tool_format or "hermes", template, added)
        self._reasoning = REASONING_FORMATS.get(self.reasoning_format, THINK_TAGS)
        self._history = HistoryRenderer(render, self._call_format)
        self._call_markers = (*self._call_format.markers, *self._call_format.partial_tokens)
        self._reasoning_markers = (self._reasoning.opener, self._reasoning.closer)
        markers = (*self._call_markers, *self._reasoning_markers)
        tokens = {marker: added[marker] for marker in markers if marker in added}
        self._special = {marker: token for marker, token in tokens.items() if entries[token].special}
        # llguidance takes any other added token for the text that it spells.
        self._grammar_tokens = self._special | {
            marker: token for marker, token in tokens.items() if marker[0] + marker[-1] == "<>"
        }
        # Harmony's markers frame every message: they are always read, and no message's text may hold them.
        is_harmony = self.tool_format == "gpt-oss"
        self._parser, self._grammar = (
            (HarmonyParser, HarmonyGrammar) if is_harmony else (StreamingParser, OutputGrammar)
        )
        self._framing = markers if is_harmony else ()
        self.markers = () if is_harmony else markers  # that answers may hold

    def render_chat(
        self,
        messages: list[TemplateMessage],
        render: Render,
        constraints: OutputConstraints,
        escape: Escape = verbatim,
        prefill: str = "",
    ) -> RenderedChat:
        """`prefill` is the start of the answer, if `render` ends the prompt with it."""
        constraints.check()
        tools = constraints.callable_tools().values()
        if tools and self.tool_format is None and self._history.shows_tools:
            advice = "if it is a known one, name it in the engine option toolCallParser"
            message = f"`tools` is not supported: this model's format of calls was not recognized; {advice}"
            raise invalid("tools", message, "unsupported_parameter")
        prompt = self._history.prompt(render, messages, constraints.tools if tools else (), escape)
        thinks = self.reasoning_format != "none"
        reasoning_state = self._reasoning.state_after(prompt, prefill) if thinks else "never"
        if tools:
            bound = constraints.must_call or not constraints.parallel or any(tool.strict for tool in tools)
        else:
            # Its earlier calls tempt a model to make another, even when it is shown no tools.
            bound = constraints.choice == "none" and any(message.get("tool_calls") for message in messages)
        formats = (constraints, self._call_format, self._reasoning, reasoning_state)
        grammar = self._grammar(*formats).build(self._grammar_tokens) if bound or constraints.answer else None
        may_reason = reasoning_state in ("possible", "open")
        markers = self._framing + self._call_markers * bool(tools) + self._reasoning_markers * may_reason
        kept = frozenset(self._special[marker] for marker in markers if marker in self._special)
        make_parser = partial(self._parser, *formats, bool(grammar))
        return RenderedChat(prompt, grammar, kept, make_parser, may_reason, self._reasoning.closer)
