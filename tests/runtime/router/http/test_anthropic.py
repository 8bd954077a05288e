"""Anthropic's routes through the real router: keys, model names, errors and resumes."""

import asyncio

import pytest

from baton_runtime.api.bodies import MAX_BODY_BYTES
from baton_runtime.router.http import response_writer
from tests.support.api.messages import COUNT_TOKENS, MESSAGES, body, joined, named_events, user
from tests.support.fakes.scripted_model import ScriptedModel, tokens_of
from tests.support.fakes.worker import EOS, ScriptedWorker, hold
from tests.support.processes.router import MODEL, until, words

pytestmark = pytest.mark.anyio

ASKED = body(user("t10"), max_tokens=8)
VERSION = {"anthropic-version": "2023-06-01"}


def error_of(reply):
    assert (reply.json()["type"], reply.json()["request_id"]) == ("error", reply.headers["request-id"])
    return reply.status_code, reply.json()["error"]["type"]


async def test_the_key_may_be_in_either_header(service):
    await service.start(ScriptedWorker(), api_key="key")
    for bearer, key in (("key", "other"), ("other", "key"), (None, "key")):
        headers = {"x-api-key": key} | ({"authorization": f"Bearer {bearer}"} if bearer else {})
        reply = await service.http.post(f"{MESSAGES}?beta=true", json=ASKED, headers=headers)
        assert reply.json()["content"] == [{"type": "text", "text": words(11, 8)}]
    for headers in ({}, {"x-api-key": ""}, {"x-api-key": "ke"}, {"x-api-key": "Bearer key"}):
        for path in (MESSAGES, COUNT_TOKENS, "/v1/models"):
            reply = await service.http.post(path, json=ASKED, headers=headers | VERSION)
            assert error_of(reply) == (401, "authentication_error")
    assert (await service.http.get("/load", headers={"x-api-key": "key"})).status_code == 401


async def test_claudes_names_mean_the_served_model_on_anthropics_routes_alone(service):
    await service.start(ScriptedWorker())
    named = {**ASKED, "model": "claude-haiku-4-5"}
    assert (await service.http.post(MESSAGES, json=named)).json()["model"] == MODEL
    assert (await service.http.post(COUNT_TOKENS, json=named)).json() == {"input_tokens": 1}
    assert (await service.http.post("/v1/chat/completions", json=named)).status_code == 404


async def test_every_refusal_has_anthropics_shape(service):
    async def full(job):
        job.fail("overloaded")

    await service.start(ScriptedWorker(full))
    http = service.http
    for reply, expected in [
        (await http.post(MESSAGES, content=b"{"), (400, "invalid_request_error")),
        (await http.post(MESSAGES, json={**ASKED, "model": "other"}), (404, "not_found_error")),
        (await http.post(f"{MESSAGES}/batches", json={}), (404, "not_found_error")),
        (await http.get("/v1/models/other", headers=VERSION), (404, "not_found_error")),
        (await http.get(MESSAGES), (405, "invalid_request_error")),
        (await http.post(MESSAGES, content=b" " * (MAX_BODY_BYTES + 1)), (413, "request_too_large")),
        (await http.post(MESSAGES, json={**ASKED, "stream": True}), (429, "rate_limit_error")),
    ]:
        assert error_of(reply) == expected
    assert reply.headers["retry-after"]
    reply = await http.post(MESSAGES, headers={f"h{n}": "x" for n in range(200)})
    assert (reply.status_code, reply.json()["type"]) == (431, "error")


async def test_a_service_without_workers_is_overloaded(service):
    await service.start()
    assert error_of(await service.http.post(MESSAGES, json=ASKED)) == (503, "overloaded_error")


async def test_a_failure_in_a_stream_is_its_last_event(service):
    await service.start(worker := ScriptedWorker(hold))
    reply = asyncio.create_task(service.http.post(MESSAGES, json={**ASKED, "stream": True}))
    (job,) = await until(lambda: worker.jobs)
    job.emit(2)
    job.fail("non_finite")
    first, *_, last = named_events((await reply).text)
    assert (first["type"], last["type"], last["error"]["type"]) == ("message_start", "error", "api_error")


async def test_a_stream_goes_on_in_the_same_block_after_its_worker_is_lost(service):
    await service.start(first := ScriptedWorker(hold))
    reply = asyncio.create_task(service.http.post(MESSAGES, json={**ASKED, "stream": True}))
    (job,) = await until(lambda: first.jobs)
    job.emit(3)
    second = await service.add(ScriptedWorker())
    await first.stop()
    assert joined((await reply).text)["content"] == [{"type": "text", "text": words(11, 8)}]
    assert second.jobs[0].request.output == [11, 12, 13]


@pytest.fixture
def _quick_pings(monkeypatch):
    monkeypatch.setattr(response_writer, "PING_SECONDS", 0.01)


async def read_through(chunks, event: str) -> str:
    text = ""
    while f"event: {event}" not in text:
        text += await anext(chunks)
    return text


@pytest.mark.usefixtures("_quick_pings")
async def test_a_stream_that_waits_gets_pings_before_and_after_its_first_token(service):
    await service.start(worker := ScriptedWorker(hold))
    async with service.http.stream("POST", MESSAGES, json={**ASKED, "stream": True}) as reply:
        chunks = reply.aiter_text()
        text = await read_through(chunks, "ping") + await read_through(chunks, "ping")
        (job,) = await until(lambda: worker.jobs)
        job.emit(3)
        text += await read_through(chunks, "content_block_delta") + await read_through(chunks, "ping")
        job.emit(5)
        text += await read_through(chunks, "message_stop")
    assert joined(text)["content"] == [{"type": "text", "text": words(11, 8)}]


@pytest.mark.usefixtures("_quick_pings")
async def test_a_failure_after_a_ping_is_an_event(service):
    await service.start(worker := ScriptedWorker(hold))
    async with service.http.stream("POST", MESSAGES, json={**ASKED, "stream": True}) as reply:
        (job,) = await until(lambda: worker.jobs)
        job.fail("non_finite")
        *pings, last = named_events((await reply.aread()).decode())
    assert ({event["type"] for event in pings}, last["error"]["type"]) == ({"ping"}, "api_error")


@pytest.mark.usefixtures("_quick_pings")
async def test_a_stream_that_has_only_had_pings_moves_to_the_pool_that_replaces_its_own(service):
    await service.start(first := ScriptedWorker(hold))
    async with service.http.stream("POST", MESSAGES, json={**ASKED, "stream": True}) as reply:
        await service.add(ScriptedWorker(fingerprint="weights-b"))
        await first.stop()
        text = (await reply.aread()).decode()
    assert joined(text)["content"] == [{"type": "text", "text": words(11, 8)}]


class LongThinker(ScriptedModel):
    """It sends all of its thinking at once, so more has arrived by the time that the router stops it."""

    step_tokens = 1  # more, as if drafts were accepted

    async def _answer(self, job):
        if job.request.output:
            job.say([*tokens_of("Done."), EOS], "stop")
            return
        tokens = [*tokens_of("<think>one two three four five six</think>Late."), EOS]
        for start in range(0, len(tokens), self.step_tokens):
            step = tokens[start : start + self.step_tokens]
            job.say(step, "stop" if EOS in step else None)


@pytest.mark.parametrize(("stream", "step_tokens"), [(False, 1), (True, 1), (True, 5), (False, 100)])
@pytest.mark.parametrize(
    ("spare", "thought", "text", "attempts"),
    [(0, "one two", "Done.", 2), (7, "one two three four five six", "Late.", 1)],
)
async def test_thinking_ends_at_its_budget(service, stream, step_tokens, spare, thought, text, attempts):
    await service.start(worker := LongThinker())
    worker.step_tokens = step_tokens
    thinking = {"type": "enabled", "budget_tokens": len(tokens_of("<think>one two")) + spare}
    reply = await service.http.post(MESSAGES, json=body(thinking=thinking, stream=stream))
    message = joined(reply.text) if stream else reply.json()
    assert (message["content"][0]["thinking"], message["content"][1]["text"]) == (thought, text)
    assert (message["stop_reason"], len(worker.jobs)) == ("end_turn", attempts)
    assert worker.jobs[-1].request.attempt == attempts - 1  # so a full queue does not refuse it
