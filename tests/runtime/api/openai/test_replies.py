"""Replies against the `openai` package's own types, and streams against whole answers."""

import json
import random
from functools import cache

import pytest
from msgspec.structs import replace
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from tokenizers import Tokenizer, processors

from baton_runtime.api.model import ModelFrontend
from tests.support.api.plans import chat, completion, streamed, whole, word_model
from tests.support.api.vocabularies import smol_files, tokenizer_of
from tests.support.fakes.worker import word_files

AWKWARD = 'a "quote", \\, \0, é 🙂 and\n\ndata: [DONE]\n\n'
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("look", "leap")]
CALLS = (
    '<tool_call>\n{"name": "look", "arguments": {"at": "END é"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "leap", "arguments": {}}\n</tool_call>'
)
ROOM, END = [1000], 2


@cache
def thinker() -> tuple[ModelFrontend, Tokenizer]:
    """SmolLM's tokenizer with Qwen's markers, as special tokens."""
    files = smol_files()
    tokenizer = Tokenizer.from_str(files.tokenizer)
    tokenizer.add_special_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    files = replace(files, tokenizer=tokenizer.to_str(), tool_call_parser="hermes", reasoning_parser="qwen3")
    return ModelFrontend(files, tokenizer.get_vocab_size()), tokenizer


def ids(text: str) -> list[int]:
    return thinker()[1].encode(text).ids


def groupings(tokens: list[int]):
    """One at a time, and then at random. The last group may be empty, as after a worker's death."""
    rng = random.Random(0)
    yield [[token] for token in tokens]
    for _ in range(20):
        cuts = sorted(rng.sample(range(1, len(tokens) + 1), rng.randint(0, len(tokens) // 2)))
        yield [tokens[start:end] for start, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True)]


def gist(choice) -> dict:
    message = choice.message
    return {
        "thinking": getattr(message, "reasoning_content", None),
        "content": message.content or None,
        "calls": [
            (call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []
        ],
        "finish": choice.finish_reason,
        "scored": choice.logprobs and b"".join(bytes(entry.bytes) for entry in choice.logprobs.content),
    }


BOTH_CALLS = [("look", {"at": "END é"}), ("leap", {})]


@pytest.mark.parametrize("logprobs", [False, True])
@pytest.mark.parametrize(
    ("written", "fields", "expected"),
    [
        (AWKWARD, {}, {"content": AWKWARD}),
        ("<think>\nhm t\n</think>\n\nt is é🙂", {}, {"thinking": "hm t", "content": "t is é🙂"}),
        ("<think>the END</think>one END two", {"stop": " END"}, {"thinking": "the END", "content": "one"}),
        ("one END two END three", {"stop": " END", "min_tokens": 3}, {"content": "one END two"}),
        ("one EN", {"stop": " END"}, {"content": "one EN"}),
        (CALLS, {"tools": TOOLS, "stop": "END"}, {"calls": BOTH_CALLS, "finish": "tool_calls"}),
        (
            f"<think>hm</think>\n\nLet me see E{CALLS}",
            {"tools": TOOLS, "stop": "END"},
            {"thinking": "hm", "content": "Let me see E", "calls": BOTH_CALLS, "finish": "tool_calls"},
        ),
    ],
    ids=["awkward", "thinking", "stop", "min-tokens", "no-stop", "calls", "everything"],
)
def test_a_chat_is_the_same_whole_and_in_any_stream(written, fields, expected, logprobs):
    model, tokens = thinker()[0], [*ids(written), END]
    expected = {"thinking": None, "content": None, "calls": [], "finish": "stop", **expected}
    fields = {**fields, "logprobs": logprobs}
    answer = ChatCompletion.model_validate(whole(chat(model, ROOM, **fields), tokens, "stop"))
    scored = (expected["content"] or "").encode()
    assert gist(answer.choices[0]) == {**expected, "scored": scored if logprobs else None}
    for groups in groupings(tokens):
        state = ChatCompletionStreamState()
        for event in streamed(chat(model, ROOM, **fields), groups, "stop"):
            state.handle_chunk(ChatCompletionChunk.model_validate(event))
        got = gist(state.get_final_completion().choices[0])
        assert got == {**expected, "scored": scored if logprobs and scored else None}


def test_calls_have_distinct_ids_and_no_content_and_a_cut_one_ends_in_length():
    model = thinker()[0]
    message = whole(chat(model, ROOM, tools=TOOLS), [*ids(CALLS), END], "stop")["choices"][0]["message"]
    assert message["content"] is None and len({call["id"] for call in message["tool_calls"]}) == 2
    (cut,) = whole(chat(model, ROOM, tools=TOOLS), ids(CALLS[:50]))["choices"]
    assert (cut["finish_reason"], cut["message"]["content"]) == ("length", None)


@pytest.mark.parametrize(
    ("thinking", "rest"), [("<think>\nhm, é\n</think>", "\n\nYes."), ("<think>\nand on", ""), ("", "Yes.")]
)
def test_reasoning_tokens_are_counted_alike_in_any_grouping(thinking, rest):
    for groups in groupings(ids(thinking + rest)):
        planned = chat(thinker()[0], ROOM)
        streamed(planned, groups)
        assert planned.choices[0].reasoning_tokens == len(ids(thinking))


@pytest.mark.parametrize("include_usage", [False, True])
def test_usage_is_streamed_last_and_only_on_request(include_usage):
    events = streamed(chat(word_model(), stream_options={"include_usage": include_usage}), [[5], [6]])
    usages = [ChatCompletionChunk.model_validate(event).usage for event in events]
    assert [usage and usage.total_tokens for usage in usages] == [None] * 4 + [5] * include_usage


def test_a_chats_logprobs_name_parts_of_characters_by_their_bytes():
    tokens = ids("a🙂")
    (choice,) = whole(chat(thinker()[0], ROOM, logprobs=True, top_logprobs=2), tokens)["choices"]
    first, second, *_ = choice["logprobs"]["content"]
    assert (first["token"], first["logprob"], first["bytes"]) == ("a", -tokens[0] / 10, [97])
    assert second["token"].startswith("bytes:\\xf0\\x9f") and second["bytes"][:2] == [0xF0, 0x9F]
    expected = [(thinker()[1].decode([900]), 0), (thinker()[1].decode([901]), -0.01)]
    assert [(other["token"], other["logprob"]) for other in first["top_logprobs"]] == expected


@pytest.mark.parametrize("as_ids", [False, True])
def test_an_echo_has_a_logprob_for_each_token_but_the_first_at_its_offset_in_the_text(as_ids):
    model, prompt, written = thinker()[0], "<|im_start|>Où 🙂 is", " la gare 🙂?"
    tokens = [*ids(written), END]
    fields = {"prompt": ids(prompt) if as_ids else prompt, "echo": True, "logprobs": 1}
    (choice,) = whole(completion(model, **fields), tokens, "stop")["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"] == prompt + written
    assert logprobs["token_logprobs"] == [None, *(-token / 10 for token in ids(prompt)[1:] + tokens)]
    assert logprobs["top_logprobs"][0] is None and logprobs["tokens"][-1] == "<|im_end|>"
    for name, offset, top in list(
        zip(*map(logprobs.get, ("tokens", "text_offset", "top_logprobs")), strict=True)
    )[1:-1]:
        assert name in top and len(top) == 2
        assert name.startswith("bytes:") or choice["text"].startswith(name, offset)
    for groups in groupings(tokens):
        parts = [event["choices"][0] for event in streamed(completion(model, **fields), groups, "stop")]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert {name: [v for part in parts for v in part["logprobs"][name]] for name in logprobs} == logprobs


def test_an_echo_leaves_out_the_start_token_that_the_tokenizer_added():
    tokenizer = Tokenizer.from_str(tokenizer_of("llama-2").to_str())
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    model = ModelFrontend(word_files(tokenizer=tokenizer.to_str()), tokenizer.get_vocab_size())
    (choice,) = whole(completion(model, prompt="ab b", echo=True, logprobs=0, max_tokens=0), [])["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab b", ["<s>", "ab", " b"])
    assert choice["logprobs"]["text_offset"] == [0, 0, 2]


def test_a_completion_keeps_special_tokens_on_request_and_holds_back_stops_for_min_tokens():
    model, tokens = thinker()[0], ids("a<think>b. c. d")
    assert Completion.model_validate(whole(completion(model), tokens)).choices[0].text == "ab. c. d"
    assert (
        whole(completion(model, skip_special_tokens=False), tokens)["choices"][0]["text"] == "a<think>b. c. d"
    )
    assert whole(completion(model, stop=".", min_tokens=4), tokens)["choices"][0]["text"] == "ab. c"
