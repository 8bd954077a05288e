"""Replies against the `openai` package's own types."""

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from baton_runtime.api.replies import ChatReply, CompletionReply, Usage
from tests.router.service import events

AWKWARD = 'a "quote", \\, \0, é and\n\ndata: [DONE]\n\n'
USAGE = Usage(prompt_tokens=3, completion_tokens=2, cached_tokens=1)


@pytest.mark.parametrize("include_usage", [False, True])
def test_chat_events_are_valid_chunks_whatever_the_text(include_usage):
    reply = ChatReply("model", include_usage)
    body = reply.opening() + reply.text(AWKWARD) + reply.closing("stop", USAGE)
    chunks = [ChatCompletionChunk.model_validate(event) for event in events(body.decode())]
    assert [chunk.choices[0].delta.content for chunk in chunks[:3]] == ["", AWKWARD, None]
    assert [chunk.usage.total_tokens for chunk in chunks if chunk.usage] == [5] * include_usage


def test_whole_answers_are_valid():
    chat = ChatCompletion.model_validate_json(ChatReply("model", False).whole(AWKWARD, "length", USAGE))
    plain = Completion.model_validate_json(CompletionReply("model", False).whole(AWKWARD, "stop", USAGE))
    assert chat.choices[0].message.content == plain.choices[0].text == AWKWARD
    assert chat.usage.prompt_tokens_details.cached_tokens == 1
