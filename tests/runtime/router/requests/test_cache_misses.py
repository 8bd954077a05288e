"""The request log and the metrics say where cached tokens came from, and why the rest were not cached."""

import json
import logging

import pytest
from msgspec.structs import replace

from baton_runtime.api.chat.outline import ChatOutline
from baton_runtime.load import TierLoad
from baton_runtime.protocol.block_hash import prefix_hashes
from baton_runtime.protocol.messages import CacheChanges
from baton_runtime.router.requests import divergence
from baton_runtime.router.requests.cache_misses import CacheMisses, KnownPrefixes
from tests.support.fakes.worker import INFO, START, ScriptedWorker, word_files
from tests.support.processes.router import bearer, config_file, tenant, until, words

pytestmark = pytest.mark.anyio

PROMPT = list(range(10, 330))
HASHES = prefix_hashes(PROMPT, INFO.block_tokens)
TEMPLATE = (
    "{{ mood }} {% for m in messages %}"
    "{% if loop.revindex < 3 %}{{ m.reasoning_content }}{% endif %} {{ m.content }} {% endfor %}"
)


@pytest.fixture
def last_line(caplog):
    caplog.set_level(logging.INFO, "baton_runtime.requests")
    return lambda: json.loads([r for r in caplog.records if r.name == "baton_runtime.requests"][-1].message)


async def report(service, worker, **changes):
    worker.load.preemptions += 1
    worker.report(**changes)

    async def has_arrived():
        return (await service.listed(worker))["preemptions"] == worker.load.preemptions

    await until(has_arrived)


async def test_every_token_of_a_prompt_has_its_tier_or_its_reason(service, last_line):
    async def answer(job):
        job.emit(100, replace(START, cached_tokens=96, host_tokens=32, store_tokens=16))

    serving, leaving = ScriptedWorker(answer), ScriptedWorker()
    serving.load.host, leaving.load.draining = TierLoad(tokens_total=500, loaded_tokens=32), True
    await service.start(serving, leaving)
    await report(service, serving, cached=HASHES[:3], host=CacheChanges(HASHES[3:7]))
    await report(service, leaving, cached=HASHES[:12])
    await report(service, leaving, evicted=HASHES[9:12])
    await service.text(prompt=PROMPT)
    hits = {"device": 48, "host": 32, "store": 16}
    misses = {"unused": 16, "elsewhere": 32, "evicted": 48, "new": 128}
    assert (last_line()["cache_hits"], last_line()["cache_misses"]) == (hits, misses)
    assert {tier: await service.metric("baton_cache_hit_tokens_total", tier=tier) for tier in hits} == hits
    assert {
        why: await service.metric("baton_cache_miss_tokens_total", reason=why) for why in misses
    } == misses
    assert await service.metric("baton_worker_host_cache_tokens", role="decode") == 500
    assert await service.metric("baton_worker_tier_loaded_tokens_total", tier="host") == 32
    assert (await service.listed(serving))["host_cache"]["tokens_total"] == 500


async def test_what_a_lost_worker_had_is_evicted_and_to_another_tenant_it_is_new(
    service, last_line, tmp_path
):
    lost, config = ScriptedWorker(), config_file(tmp_path, tenant("other"), tenant("default"))
    await service.start(lost, ScriptedWorker(), live_config=config)
    service.http.headers.update(bearer("default"))
    await report(service, lost, cached=HASHES)
    await lost.stop()
    await until(lambda: len(service.router.fleet.registry.workers) == 1)
    for key, evicted in ("other", 0), ("default", 304):
        await service.text(key=key, prompt=PROMPT)
        assert last_line()["cache_misses"] == {
            "unused": 0,
            "elsewhere": 0,
            "evicted": evicted,
            "new": 320 - evicted,
        }


@pytest.mark.parametrize(("reason", "misses"), [(None, {"unused": 64}), ("swamped", {"elsewhere": 64})])
def test_the_prefill_worker_is_elsewhere_if_the_request_did_not_go_there(reason, misses):
    start = replace(START, local_reason=reason)
    assert KnownPrefixes(0, 64, 64, 64).explain(start, 100)[1] == CacheMisses(new=36, **misses)


async def test_requests_with_one_key_go_to_one_worker(service):
    await service.start(*(workers := [ScriptedWorker() for _ in range(4)]))
    for number in range(8):
        await service.text(prompt=[10 + number], max_tokens=1, prompt_cache_key="a session")
    assert sorted(len(worker.jobs) for worker in workers) == [0, 0, 0, 8]


def chat(turns):
    messages = [{"role": "system", "content": words(100, 50)}]
    for turn in range(turns):
        messages.append({"role": "user", "content": words(200 + turn, 40)})
        messages.append({"role": "assistant", "content": words(300 + turn, 40)})
    return {"messages": messages[:-1], "max_tokens": 1}


def edited(body, index, **fields):
    body["messages"][index] |= fields or {"content": "t999"}
    return body


CASES = {
    "the next turn": (chat(2), chat(3), None),
    "the same turn": (chat(2), chat(2), None),
    "an earlier turn": (chat(3), chat(1), None),
    "another conversation": (chat(1), edited(chat(1), 1), None),
    "a new system prompt": (chat(1), edited(chat(2), 0), {"part": "system", "message": 0}),
    "a shortened answer": (chat(3), edited(chat(4), 2), {"part": "assistant", "message": 2}),
    "an edited question": (chat(2), edited(chat(2), 3), {"part": "user", "message": 3}),
    "a new tool": (
        chat(1),
        chat(2) | {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "none"},
        {"part": "tools", "message": None},
    ),
    "a new option": (
        chat(1),
        chat(2) | {"chat_template_kwargs": {"mood": "t7"}},
        {"part": "options", "message": None},
    ),
    "reasoning that the template drops": (
        edited(chat(2), 2, reasoning_content="t8"),
        edited(chat(3), 2, reasoning_content="t8"),
        {"part": "template", "message": None},
    ),
}


@pytest.mark.parametrize(("earlier", "later", "expected"), CASES.values(), ids=CASES)
async def test_the_log_says_where_a_chat_left_its_conversation(service, last_line, earlier, later, expected):
    await service.start(ScriptedWorker(files=word_files(chat_template=TEMPLATE)))
    for body in chat(1), earlier, later:
        (await service.http.post("/v1/chat/completions", json=body)).raise_for_status()
    assert last_line()["divergence"] == expected
    assert "t999" not in json.dumps(last_line())
    part = {"part": expected["part"]} if expected else {}
    assert await service.metric("baton_prompt_divergences_total", **part) == bool(expected)


async def test_no_chat_is_compared_with_one_of_another_tenant_or_salt(service, last_line, tmp_path):
    await service.start(ScriptedWorker(), live_config=config_file(tmp_path, tenant("a"), tenant("b")))
    changed = edited(chat(2), 0)
    for key, body in ("a", chat(1)), ("b", changed), ("a", changed | {"cache_salt": "x"}), ("a", changed):
        await service.http.post("/v1/chat/completions", json=body, headers=bearer(key))
        assert bool(last_line()["divergence"]) == (key == "a" and body is changed)


def test_branches_that_take_turns_diverge_once():
    conversations, found = divergence.RecentConversations(), []
    for turns in range(4):
        for branch in b"a", b"b":
            digests = bytes(range(8)) + b"".join(branch + n.to_bytes(7) for n in range(2 * turns))
            outline = ChatOutline(b"", b"", digests, ["user", *["assistant", "user"] * turns])
            found.append(conversations.add(b"", outline, [1]))
    assert [*filter(None, found)] == [divergence.Divergence("assistant", 1)]


def test_only_recent_conversations_are_kept(monkeypatch):
    monkeypatch.setattr(divergence, "MAX_TURN_BYTES", 10 * (divergence.TURN_BYTES + 8))
    conversations = divergence.RecentConversations()

    def add(number, tools):
        return conversations.add(b"", ChatOutline(tools, b"", number.to_bytes(8), ["user"]), [1])

    for number in range(20):
        add(number, b"old")
    assert [bool(add(number, b"new")) for number in (19, 10, 9)] == [True, True, False]
