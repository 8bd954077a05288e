"""Requests that are planned and answered with no router, from tokens that a test chooses."""

import json

from baton_runtime.api.bodies import parse
from baton_runtime.api.endpoint import RequestPlan, ServedModel, StreamingReply, TokenUsage
from baton_runtime.api.model import ModelFrontend
from baton_runtime.api.openai.endpoints import ENDPOINTS
from baton_runtime.protocol.messages import RequestOutput
from tests.support.fakes.worker import WORDS, score_of, word_files
from tests.support.processes.router import events

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USAGE = TokenUsage(prompt_tokens=3, completion_tokens=2, cached_tokens=1)


def word_model(**changes) -> ModelFrontend:
    return ModelFrontend(word_files(**changes), WORDS)


def plan(path: str, model: ModelFrontend, lengths=(64,), **fields) -> RequestPlan:
    endpoint = ENDPOINTS[path]
    return endpoint.plan(
        parse(json.dumps(fields).encode(), endpoint.body), ServedModel("model", model, lengths)
    )


def chat(model: ModelFrontend, lengths=(64,), **fields) -> RequestPlan:
    return plan(CHAT, model, lengths, **{"messages": [{"role": "user", "content": "t5"}], **fields})


def completion(model: ModelFrontend, lengths=(64,), **fields) -> RequestPlan:
    return plan(COMPLETIONS, model, lengths, **{"prompt": "t5", **fields})


def _deltas(planned: RequestPlan, groups: list[list[int]], finish: str):
    (choice,) = planned.choices
    params = choice.params
    for number, tokens in enumerate(groups):
        output = RequestOutput(0, list(tokens), finish if number == len(groups) - 1 else None)
        if params.top_logprobs is not None:
            output.logprobs = [score_of(token, params.top_logprobs) for token in tokens]
        if params.prompt_logprobs is not None and not number:
            output.prompt_logprobs = [score_of(token, params.prompt_logprobs) for token in choice.prompt[1:]]
        yield (delta := choice.read(output))
        if delta.finish:
            return


def whole(planned: RequestPlan, tokens: list[int], finish: str = "length") -> dict:
    return json.loads(planned.reply.whole(list(_deltas(planned, [tokens], finish)), USAGE))


def streamed(planned: RequestPlan, groups: list[list[int]], finish: str = "length") -> list[dict]:
    reply = planned.reply
    assert isinstance(reply, StreamingReply)
    body = reply.opening() + b"".join(map(reply.update, _deltas(planned, groups, finish)))
    return events((body + reply.closing(USAGE)).decode())
