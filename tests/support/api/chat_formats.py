"""A small tokenizer for each family of models, with its markers, and sample calls."""

# ruff: noqa: RUF001
import json
from dataclasses import dataclass
from functools import cache

import jinja2
import pytest
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from baton_runtime.api.errors import invalid
from baton_runtime.api.parsers import (
    ArgumentsDelta,
    ContentDelta,
    ModelFormats,
    OutputConstraints,
    ReasoningDelta,
    ToolCallStart,
    ToolSpec,
)
from baton_runtime.api.parsers.known_formats import REASONING_FORMATS, THINK_TAGS, TOOL_CALL_FORMATS
from baton_runtime.protocol.worker_info import TokenizerFiles

WEATHER = ToolSpec(
    "get_weather",
    "The weather in a city.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city"],
    },
)
CLOCK = ToolSpec("get_time")
TOOLS = (WEATHER, CLOCK)
QUESTION = [{"role": "user", "content": "Hello"}]

# Two calls, laid out as each maker's chat template lays them out.
CALLS = [("get_weather", {"city": "Zürich", "days": 2}), ("get_time", {})]
SAMPLES = {
    "hermes": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Zürich", "days": 2}}\n'
    '</tool_call>\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>',
    "llama3": '{"name": "get_weather", "parameters": {"city": "Zürich", "days": 2}}; '
    '{"name": "get_time", "parameters": {}}',
    "granite": '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Zürich", "days": 2}}, '
    '{"name": "get_time", "arguments": {}}]',
    "deepseekv3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>get_weather\n"
    '```json\n{"city": "Zürich", "days": 2}\n```<｜tool▁call▁end｜>\n'
    "<｜tool▁call▁begin｜>function<｜tool▁sep｜>get_time\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "deepseekv31": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>get_weather<｜tool▁sep｜>"
    '{"city": "Zürich", "days": 2}<｜tool▁call▁end｜>'
    "<｜tool▁call▁begin｜>get_time<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "glm45": "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>Zürich</arg_value>\n"
    "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n<tool_call>get_time\n</tool_call>",
    "glm47": "<tool_call>get_weather<arg_key>city</arg_key><arg_value>Zürich</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>get_time</tool_call>",
    "qwen3_coder": "<tool_call>\n<function=get_weather>\n<parameter=city>\nZürich\n</parameter>\n"
    "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
    "<tool_call>\n<function=get_time>\n</function>\n</tool_call>",
    "minimax-m2": '<minimax:tool_call>\n<invoke name="get_weather">\n'
    '<parameter name="city">Zürich</parameter>\n<parameter name="days">2</parameter>\n</invoke>\n'
    '<invoke name="get_time">\n</invoke>\n</minimax:tool_call>',
    "deepseekv32": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="get_weather">\n'
    '<｜DSML｜parameter name="city" string="true">Zürich</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="get_time">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:0"
    '<|tool_call_argument_begin|>{"city": "Zürich", "days": 2}<|tool_call_end|>'
    "<|tool_call_begin|>functions.get_time:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "mistral": '[TOOL_CALLS]get_weather[ARGS]{"city": "Zürich", "days": 2}[TOOL_CALLS]get_time[ARGS]{}',
    "gemma4": '<|tool_call>call:get_weather{city:<|"|>Zürich<|"|>,days:2}<tool_call|>'
    "<|tool_call>call:get_time{}<tool_call|>",
    "llama4": '{"name": "get_weather", "parameters": {"city": "Zürich", "days": 2}}'
    '{"name": "get_time", "parameters": {}}',
    "pythonic": '[get_weather(city="Zürich", days=2), get_time()]',
    "phi4": '<|tool_call|>[{"name": "get_weather", "arguments": {"city": "Zürich", "days": 2}}, '
    '{"name": "get_time", "arguments": {}}]<|/tool_call|>',
}
FAMILIES = list(SAMPLES)
# For the tests that take a second for each family. The quick ones have every syntax of arguments.
_QUICK = ("hermes", "llama3", "granite", "deepseekv3", "glm45", "qwen3_coder", "gemma4")
TIERED_FAMILIES = [name if name in _QUICK else pytest.param(name, marks=pytest.mark.slow) for name in SAMPLES]
TAGGED = ["glm45", "glm47", "qwen3_coder", "minimax-m2", "deepseekv32"]
NEVER_TOKENS = {
    *("<function=", "</function>", "<parameter=", "</parameter>"),
    *('<invoke name="', "</invoke>", '<parameter name="'),
}
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]{{ opening }}"


@cache
def tokenizer_with(markers: tuple[str, ...], kind: str) -> Tokenizer:
    """Its tokens straddle the markers' edges. The markers are `special` or `added` tokens, or `spelled`."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=330, initial_alphabet=alphabet, special_tokens=["<eos>"], show_progress=False
    )
    tokenizer.train_from_iterator(SAMPLES.values(), trainer)
    if kind != "spelled":
        (tokenizer.add_special_tokens if kind == "special" else tokenizer.add_tokens)(list(markers))
    return tokenizer


@cache
def _compiled(template):
    environment = jinja2.Environment()
    environment.filters["tojson"] = lambda value, indent=None: json.dumps(value, indent=indent)
    return environment.from_string(template)


def renderer(template, **variables):
    compiled = _compiled(template)

    def render(messages, tools):
        try:
            return compiled.render(messages=messages, tools=tools, **variables)
        except Exception as error:
            raise invalid("messages", str(error)) from None

    return render


@dataclass
class Answer:
    thinking: str = ""
    content: str = ""
    calls: tuple = ()

    def parsed_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def split(render_chat, *pieces, last="") -> Answer:
    parser, answer, calls = render_chat.make_parser(), Answer(), []
    events = [event for piece in pieces for event in parser.feed(piece, False)] + parser.feed(last, True)
    for event in events:
        assert isinstance(event, ToolCallStart) or event.text
        match event:
            case ReasoningDelta(text):
                answer.thinking += text
            case ContentDelta(text):
                answer.content += text
            case ToolCallStart(index, name):
                assert index == len(calls)
                calls.append((name, ""))
            case ArgumentsDelta(index, text):
                assert index == len(calls) - 1
                calls[index] = (calls[index][0], calls[index][1] + text)
    assert parser.calls == len(calls)
    answer.calls = tuple(calls)
    return answer


class GrammarJudge:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self._guide = LLTokenizer(tokenizer.to_str(), n_vocab=tokenizer.get_vocab_size(), eos_token=[0])

    def matcher(self, grammar):
        matcher = LLMatcher(self._guide, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def accepts(self, grammar, text):
        """Goes by the masks, as a worker does."""
        matcher = self.matcher(grammar)
        for token in [*self.tokenizer.encode(text).ids, 0]:
            if not matcher.compute_logit_bias()[token]:
                return False
            matcher.consume_token(token)
        return not matcher.is_error()


class Family(GrammarJudge):
    def __init__(self, name, kind, reasoning):
        self.call_format = call_format = TOOL_CALL_FORMATS[name]
        self.markers, tags = call_format.markers, REASONING_FORMATS.get(reasoning, THINK_TAGS)
        self.opener = call_format.openers[0] if call_format.usually_bare else ""  # of a call after text
        tokens = call_format.partial_tokens or [one for one in self.markers if one not in NEVER_TOKENS]
        super().__init__(tokenizer_with((*tokens, tags.opener, tags.closer), kind))
        files = TokenizerFiles("", "{}", "{}", PLAIN, (0,), "", name, reasoning)
        self.formats = ModelFormats(files, self.tokenizer, renderer(PLAIN))

    def render_chat(self, tools=TOOLS, opening="", messages=QUESTION, **constraints):
        return self.formats.render_chat(
            messages, renderer(PLAIN, opening=opening), OutputConstraints(tools, **constraints)
        )


@cache
def family(name, kind="added", reasoning="qwen3") -> Family:
    return Family(name, kind, reasoning)
