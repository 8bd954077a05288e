"""Whatever an answer holds, and wherever it is cut off, it is taken back as history."""

import random

import pytest

from baton_runtime.api.model import ModelFrontend
from baton_runtime.api.parsers.known_formats import TOOL_CALL_FORMATS
from baton_runtime.protocol.worker_info import TokenizerFiles
from tests.support.api.chat_formats import FAMILIES, SAMPLES, TOOLS, family
from tests.support.api.plans import chat, plan, whole

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "Hello"}]
CHAT_TOOLS = [tool.described() for tool in TOOLS]
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in CHAT_TOOLS]
ROOM = (16384,)
# Templates that walk an object of arguments, that join their text, and that know only alternating turns.
TEMPLATES = [
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + calls + "{% endfor %}"
    for calls in (
        "{% for c in m.tool_calls %}{{ c.function.name }}"
        "{% for key, value in c.function.arguments.items() %}{{ key }}={{ value }}{% endfor %}{% endfor %}",
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}",
        "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}",
    )
]
FAULTS = ['"', "\\", "\\ud83d", "}", "]", ",", "NaN", "1e999", "9" * 600, "[" * 150, "\0", "\n"]


def replay_chat(model, tokens, finish):
    answer = whole(chat(model, ROOM, messages=ASK, tools=CHAT_TOOLS), tokens, finish)
    said = answer["choices"][0]["message"]
    calls = said.get("tool_calls", [])
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Again."} for call in calls]
    (choice,) = chat(model, ROOM, messages=[*ASK, said, *results, *ASK], tools=CHAT_TOOLS).choices
    return choice.prompt, [call["function"]["name"] for call in calls]


def replay_response(model, tokens, finish):
    output = whole(plan("/v1/responses", model, ROOM, input=ASK, tools=FUNCTIONS), tokens, finish)["output"]
    calls = [item for item in output if item["type"] == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": one["call_id"], "output": "Again."} for one in calls
    ]
    (choice,) = plan(
        "/v1/responses", model, ROOM, input=[*ASK, *output, *results, *ASK], tools=FUNCTIONS
    ).choices
    return choice.prompt, [call["name"] for call in calls]


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("replay", [replay_chat, replay_response])
def test_any_answer_cut_off_at_any_token_is_taken_back(name, replay):
    tokenizer, chance = family(name, "spelled").tokenizer, random.Random(name)
    models = [
        ModelFrontend(TokenizerFiles(tokenizer.to_str(), "{}", "{}", one, (0,), "", name, "qwen3"), 400)
        for one in TEMPLATES
    ]
    tokens = tokenizer.encode(f"<think>Hm.</think>{SAMPLES[name]} Wait.").ids
    answers = [(tokens[:length], "length") for length in range(len(tokens) + 1)]
    for fault in [*FAULTS, *TOOL_CALL_FORMATS[name].markers] * 2:
        at = chance.randrange(SAMPLES[name].index("city"), SAMPLES[name].index("get_time"))
        answers.append((tokenizer.encode(SAMPLES[name][:at] + fault + SAMPLES[name][at:]).ids, "stop"))
    counts = set()
    for answer in answers:
        for model in models:
            prompt, called = replay(model, *answer)
            assert model.decode(prompt).count("Again.") == len(called)
            counts.add(len(called))
    assert counts == {0, 1, 2}
