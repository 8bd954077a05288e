"""Which formats a model has, and what follows from them for one request."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenizers import Tokenizer

from baton_runtime.api.errors import invalid
from baton_runtime.api.parsers import deepseek, glm
from baton_runtime.api.parsers.constraints import Wanted
from baton_runtime.api.parsers.grammar import turn_grammar
from baton_runtime.api.parsers.history import History, Message, Quote, Render, verbatim
from baton_runtime.api.parsers.json_calls import Granite, Hermes, Llama3
from baton_runtime.api.parsers.streaming import THINK, THINK_END, Splitter, Thought
from baton_runtime.api.parsers.tool_format import Syntax
from baton_runtime.protocol.messages import TokenizerFiles

SYNTAXES: dict[str, Syntax] = {
    "hermes": Hermes(),
    "llama3": Llama3(),
    "deepseekv3": deepseek.DeepSeek(fenced=True),
    "deepseekv31": deepseek.DeepSeek(fenced=False),
    "glm45": glm.Glm(),
    "granite": Granite(),
}


@dataclass(frozen=True)
class Turn:
    prompt: str
    grammar: str | None
    kept_tokens: frozenset[int]
    splitter: Callable[[], Splitter]
    may_think: bool


def _tool_format(template: str, added: dict[str, int]) -> str | None:
    if glm.KEY in template:
        return "glm45"
    if deepseek.SEPARATOR in template:
        return "deepseekv3" if "```" in template else "deepseekv31"
    if "<|tool_call|>" in template and "<|start_of_role|>" in template:
        return "granite"
    if "<function=" in template:  # shares its outer markers with Hermes or Llama, and nothing else
        return None
    if "<tool_call>" in template:
        return "hermes"
    if "<|python_tag|>" in added and "ipython" in template and '"parameters"' in template:
        return "llama3"
    return "granite" if added.keys() >= {"<|tool_call|>", "<|start_of_role|>"} else None


class Formats:
    """A model that has no format of tool calls is taught Hermes's in its prompt."""

    def __init__(self, files: TokenizerFiles, tokenizer: Tokenizer, render: Render) -> None:
        entries = tokenizer.get_added_tokens_decoder()
        self._added = {entry.content: token for token, entry in entries.items()}
        self._special = frozenset(token for token, entry in entries.items() if entry.special)
        template = files.chat_template or ""
        given = files.tool_call_parser
        self.tool_format = _tool_format(template, self._added) if given == "auto" else given
        self.reasoning_format = files.reasoning_parser
        if self.reasoning_format == "auto":
            thinks = THINK in template or THINK_END in template
            self.reasoning_format = "qwen3" if thinks else "none"
        self._syntax = SYNTAXES[self.tool_format or "hermes"]
        self._history = History(render, self._syntax)
        self.markers = (*self._syntax.markers, THINK, THINK_END)  # that answers may hold

    def turn(self, messages: list[Message], render: Render, wanted: Wanted, quote: Quote = verbatim) -> Turn:
        wanted.check()
        tools = wanted.callable_tools().values()
        if tools and self.tool_format is None and self._history.shows_tools:
            advice = "if it is a known one, name it in the engine option toolCallParser"
            message = f"`tools` is not supported: this model's format of calls was not recognized; {advice}"
            raise invalid("tools", message, "unsupported_parameter")
        prompt = self._history.prompt(render, messages, wanted.tools if tools else (), quote)
        thought = self._thought(prompt)
        if tools:
            bound = wanted.must_call or not wanted.parallel or any(tool.strict for tool in tools)
        else:
            # Its earlier calls tempt a model to make another, even when it is shown no tools.
            bound = wanted.choice == "none" and any(message.get("tool_calls") for message in messages)
        grammar = turn_grammar(wanted, self._syntax, thought, self._added) if bound or wanted.answer else None
        markers = [*(self._syntax.markers if tools else ())]
        may_think = thought in ("possible", "open")
        markers += [THINK, THINK_END] if may_think else []
        kept = self._special.intersection(self._added.get(marker) for marker in markers)
        splitter = partial(Splitter, wanted, self._syntax, thought, bool(grammar))
        return Turn(prompt, grammar, kept, splitter, may_think)

    def _thought(self, prompt: str) -> Thought:
        if self.reasoning_format == "none":
            return "never"
        end = prompt[-64:].rstrip()
        if end.endswith(THINK_END):
            return "closed"
        return "open" if end.endswith(THINK) or self.reasoning_format == "deepseek-r1" else "possible"
