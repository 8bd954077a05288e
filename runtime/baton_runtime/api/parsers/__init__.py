"""How a model writes its thinking and its tool calls, and the grammars that hold it to a format.

    formats = Formats(files, tokenizer, render)      # once for a model
    turn = formats.turn(messages, render, Wanted(tools, choice, parallel, answer))
    turn.prompt                                      # the text to tokenize
    turn.grammar                                     # for `SamplingParams.grammar`; None if it is free
    turn.kept_tokens                                 # special tokens that the detokenizer must spell out
    splitter = turn.splitter()                       # one for each choice
    splitter.feed(text, last)                        # -> [Thinking | Content | Call | Arguments]
    splitter.calls                                   # how many calls have begun

    answer_grammar(Schema(...) or Regex(...))        # for a plain completion

`render(messages, tools)` applies the chat template, and `tools` may be None. `messages` are in OpenAI's
shape, with text as `content` and as each call's `arguments`. Bad input raises `ApiError`. Checking a grammar
waits for a child process, so call `turn` and `answer_grammar` from a thread when there are tools or an
answer format. Nothing else here does any I/O.
"""

from baton_runtime.api.parsers.constraints import Named, Regex, Schema, Tool, Wanted
from baton_runtime.api.parsers.events import Arguments, Call, Content, Event, Thinking
from baton_runtime.api.parsers.grammar import answer_grammar
from baton_runtime.api.parsers.model_formats import Formats, Turn
from baton_runtime.api.parsers.streaming import Splitter

__all__ = [
    "Arguments",
    "Call",
    "Content",
    "Event",
    "Formats",
    "Named",
    "Regex",
    "Schema",
    "Splitter",
    "Thinking",
    "Tool",
    "Turn",
    "Wanted",
    "answer_grammar",
]
