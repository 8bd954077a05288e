"""No field that would change the answer is passed over, and no other is refused."""

import pytest
from huggingface_hub import ChatCompletionInput, TextGenerationInputGenerateParameters
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import FunctionToolParam, response_create_params
from openai.types.shared_params import Reasoning

from baton_runtime.api.errors import ApiError
from baton_runtime.api.openai.embeddings import EmbeddingRequest
from baton_runtime.api.openai.endpoints import ENDPOINTS
from baton_runtime.api.openai.requests import ChatRequest, CompletionRequest
from baton_runtime.api.openai.responses import request as responses_request
from baton_runtime.api.openai.responses.request import ResponseRequest
from baton_runtime.api.openai.unsupported import RESPONSES, FieldRefusal
from tests.support.api.plans import CHAT, COMPLETIONS, plan, word_model

RESPOND, EMBED, TOKENIZE = "/v1/responses", "/v1/embeddings", "/tokenize"
USER = {"role": "user", "content": "t5"}
TOOL = {"type": "function", "function": {"name": "f"}}
SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}}
LEAST = {
    CHAT: {"messages": [USER], "seed": 1},
    COMPLETIONS: {"prompt": "t5", "seed": 1},
    RESPOND: {"input": "t5", "seed": 1},
    EMBED: {"input": "t5"},
    TOKENIZE: {"messages": [USER]},
}
PLAIN = word_model()
THINKER = word_model(
    chat_template="{# </think> #}{% for m in messages %}{{ m.reasoning_content }} {{ m.content }} "
    "{% endfor %}{{ {true: 't7', false: 't8'}.get(enable_thinking, 't9') }}"
)
# Labels, hints about speed or price, and settings of what is refused anyway.
WITHOUT_EFFECT = {"user", "safety_identifier", "metadata", "service_tier", "prediction", "storage_routing"}
WITHOUT_EFFECT |= {"prompt_cache_options", "prompt_cache_retention", "access_programs"}
WITHOUT_EFFECT |= {"max_tool_calls", "stream_options", "details", "do_sample"}


def asked(path, model=PLAIN, /, **fields):
    planned = plan(path, model, (512,), **{**LEAST[path], **fields})
    return [(one.prompt, one.params) for one in planned.choices] or planned.reply.whole([], None)


def refusal(path, model=PLAIN, **fields) -> ApiError:
    with pytest.raises(ApiError) as raised:
        asked(path, model, **fields)
    assert raised.value.status == 400 and f"`{raised.value.param}`" in raised.value.message
    return raised.value


@pytest.mark.parametrize(
    ("kind", "table", "theirs"),
    [
        (ChatRequest, None, chat_create_params.CompletionCreateParamsStreaming),
        (CompletionRequest, None, completion_create_params.CompletionCreateParamsStreaming),
        (EmbeddingRequest, None, embedding_create_params.EmbeddingCreateParams),
        (ResponseRequest, None, response_create_params.ResponseCreateParamsStreaming),
        (responses_request.ReasoningOptions, RESPONSES["reasoning"], Reasoning),
        (responses_request.ResponseTool, RESPONSES["tools"], FunctionToolParam),
        (ChatRequest, None, ChatCompletionInput),
        (CompletionRequest, None, TextGenerationInputGenerateParameters),
    ],
)
def test_every_field_of_openais_and_tgis_clients_is_served_refused_or_without_effect(kind, table, theirs):
    known = {*kind.__struct_fields__, *(table or kind.unsupported), *WITHOUT_EFFECT}
    assert not theirs.__annotations__.keys() - known


@pytest.mark.parametrize("path", LEAST)
def test_null_neutral_and_unknown_fields_change_nothing(path):
    kind = ENDPOINTS[path].body
    refused = {name: one.neutral for name, one in kind.unsupported.items() if isinstance(one, FieldRefusal)}
    assert not refused.keys() & set(kind.__struct_fields__)
    nulls = {name: None for name in (*kind.unsupported, *kind.__struct_fields__) if name not in LEAST[path]}
    del nulls["model"]
    neutral = [{name: value} for name, values in refused.items() for value in values]
    for fields in (nulls, *neutral, {"user": "kim", "unheard_of": {"a": [1]}}):
        assert asked(path, **fields) == asked(path)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPOND])
def test_the_defaults_of_vllms_and_sglangs_request_types_are_taken(path):
    off = """use_beam_search include_stop_str_in_output no_stop_trim return_hidden_states return_token_ids
        return_routed_experts return_meta_info return_token_offsets continue_final_message"""
    on = """include_reasoning separate_reasoning stream_reasoning spaces_between_special_tokens
        skip_special_tokens add_generation_prompt return_mm_kwargs return_flat_raw_top_logprobs_b64"""
    defaults = dict.fromkeys(off.split(), False) | dict.fromkeys(on.split(), True)
    defaults |= {"length_penalty": 1.0, "priority": 0, "bad_words": [], "stop": [], "request_id": "r"}
    assert asked(path, **defaults, stream_options={"continuous_usage_stats": True}) == asked(path)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPOND])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lora_path", "other"),
        ("stop_regex", "[a-z]"),
        ("input_ids", [5]),
        ("return_hidden_states", "last"),
        ("guided_json", {}),
        ("thinking_token_budget", 0),
        ("best_of", 2),
        ("allowed_token_ids", [1] * 1000),
    ],
)
def test_another_servers_field_is_refused_by_name_on_every_route(path, name, value):
    error = refusal(path, **{name: value})
    assert (error.code, error.param) == ("unsupported_parameter", name)


PICTURE = {"type": "image_url", "image_url": {"url": "data:,", "max_dynamic_patch": 4}}
MISPLACED = "response_format.json_schema.schema"


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"modalities": ["audio"]}, "modalities"),
        (CHAT, {"reasoning": {"effort": "high"}}, "reasoning"),
        (CHAT, {"tool_prompt": "Call it."}, "tool_prompt"),
        (CHAT, {"messages": [USER, {**USER, "tools": [TOOL]}]}, "messages[1].tools"),
        (
            CHAT,
            {"messages": [{**USER, "content": [PICTURE]}]},
            "messages[0].content[0].image_url.max_dynamic_patch",
        ),
        (CHAT, {"tools": [{**TOOL, "defer_loading": True}]}, "tools[0].defer_loading"),
        (
            CHAT,
            {"tools": [{**TOOL, "function": {"name": "f", "arguments": SCHEMA}}]},
            "tools[0].function.arguments",
        ),
        (CHAT, {"response_format": {"type": "json_object", "value": SCHEMA}}, "response_format.value"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, MISPLACED),
        (CHAT, {"response_format": {"type": "json_object", "json_schema": {"schema": SCHEMA}}}, MISPLACED),
        (
            COMPLETIONS,
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            "response_format.schema",
        ),
        (COMPLETIONS, {"suffix": "t1"}, "suffix"),
        (RESPOND, {"max_tokens": 5}, "max_tokens"),
        (RESPOND, {"return_token_ids": True}, "return_token_ids"),
        (RESPOND, {"structured_outputs": {"choice": ["a"]}}, "structured_outputs"),
        (RESPOND, {"bad_words": ["a"]}, "bad_words"),
        (RESPOND, {"text": {"format": {"type": "json_object", "schema": SCHEMA}}}, "text.format.schema"),
        (RESPOND, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPOND, {"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "input[0].encrypted_content"),
        (EMBED, {"lora_path": "other"}, "lora_path"),
        (EMBED, {"embed_dtype": "float16"}, "embed_dtype"),
        (TOKENIZE, {"documents": [{"text": "t5"}]}, "documents"),
    ],
)
def test_a_field_is_refused_by_its_path(path, fields, param):
    assert refusal(path, **fields).param == param


@pytest.mark.parametrize("path", [CHAT, RESPOND, TOKENIZE])
def test_enable_thinking_is_honoured_or_refused(path):
    for wanted in (True, False):
        same = asked(path, THINKER, chat_template_kwargs={"enable_thinking": wanted})
        assert asked(path, THINKER, enable_thinking=wanted) == same != asked(path, THINKER)
    assert asked(path, enable_thinking=False) == asked(path)
    assert refusal(path, enable_thinking=True).param == "enable_thinking"


@pytest.mark.parametrize("path", [CHAT, TOKENIZE])
def test_thinking_is_another_name_for_enable_thinking(path):
    for wanted, kind in ((True, "enabled"), (False, "disabled")):
        same = asked(path, THINKER, enable_thinking=wanted)
        assert asked(path, THINKER, thinking={"type": kind}) == asked(path, THINKER, thinking=wanted) == same
    assert asked(path, thinking={"type": "disabled"}) == asked(path)
    assert refusal(path, thinking=True).param == "thinking"
    assert refusal(path, THINKER, thinking=True, enable_thinking=False).param == "thinking"
    budget = {"type": "enabled", "budget_tokens": 9}
    assert refusal(path, THINKER, thinking=budget).param == "thinking.budget_tokens"


@pytest.mark.parametrize("name", ["include_reasoning", "separate_reasoning"])
def test_how_thinking_is_returned_matters_only_where_there_may_be_some(name):
    for path in (CHAT, COMPLETIONS):
        assert asked(path, **{name: False}) == asked(path)
    for path in (CHAT, RESPOND):
        assert refusal(path, THINKER, **{name: False}).param == name


def test_enable_thinking_must_agree_with_the_effort():
    assert refusal(CHAT, THINKER, enable_thinking=True, reasoning_effort="none").param == "reasoning_effort"
    assert asked(CHAT, THINKER, enable_thinking=True, reasoning_effort="low")


def test_earlier_thinking_may_have_vllms_name():
    def after(**fields):
        return asked(CHAT, THINKER, messages=[USER, {"role": "assistant", "content": "t6", **fields}, USER])

    assert after(reasoning="t4") == after(reasoning_content="t4") != after()


def test_tokenize_counts_what_a_chat_would_send():
    assert (
        asked(TOKENIZE, tools=[TOOL], tool_choice="none") == asked(TOKENIZE) != asked(TOKENIZE, tools=[TOOL])
    )
    assert asked(TOKENIZE, THINKER, reasoning_effort="none") == asked(
        TOKENIZE, THINKER, enable_thinking=False
    )
