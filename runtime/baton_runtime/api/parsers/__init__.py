"""Reasoning and tool-call parsers, and the grammars that hold a model to a format.

    formats = ModelFormats(files, tokenizer, render)  # once for a model
    chat = formats.render_chat(messages, render, OutputConstraints(tools, choice, parallel, answer))
    chat.prompt                  # the text to tokenize
    chat.grammar                 # for `SamplingParams.grammar`; None if the output is free
    chat.kept_tokens             # special tokens that the detokenizer must spell out
    parser = chat.make_parser()  # one for each choice
    parser.feed(text, last)      # -> [ReasoningDelta | ContentDelta | ToolCallStart | ArgumentsDelta]
    parser.calls                 # how many calls have begun

    answer_grammar(SchemaConstraint(...) or RegexConstraint(...))  # for /v1/completions

`render(messages, tools)` applies the chat template, and `tools` may be None. `messages` are in OpenAI's
shape, with text as `content` and as each call's `arguments`. Bad input raises `ApiError`. Checking a grammar
waits for a child process, so call `render_chat` and `answer_grammar` from a thread when there are tools or
an answer format. Nothing else here does any I/O.
"""

from baton_runtime.api.grammars.constraints import RegexConstraint, SchemaConstraint
from baton_runtime.api.parsers.constraints import ForcedTool, OutputConstraints, ToolSpec
from baton_runtime.api.parsers.events import (
    ArgumentsDelta,
    ContentDelta,
    OutputEvent,
    ReasoningDelta,
    ToolCallStart,
)
from baton_runtime.api.parsers.grammar import answer_grammar
from baton_runtime.api.parsers.model_formats import ModelFormats, RenderedChat
from baton_runtime.api.parsers.streaming import StreamingParser

__all__ = [
    "ArgumentsDelta",
    "ContentDelta",
    "ForcedTool",
    "ModelFormats",
    "OutputConstraints",
    "OutputEvent",
    "ReasoningDelta",
    "RegexConstraint",
    "RenderedChat",
    "SchemaConstraint",
    "StreamingParser",
    "ToolCallStart",
    "ToolSpec",
    "answer_grammar",
]
