"""Usage by tenant and by model, in the metrics and in the request log."""

import asyncio
import json
import logging
import re
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from baton_runtime.live_config import Tenant
from baton_runtime.protocol.messages import FirstTokenStats
from baton_runtime.router import usage
from baton_runtime.router.requests.context import RequestContext
from baton_runtime.router.requests.stats import RequestStats
from tests.support.fakes.worker import ScriptedWorker, hold
from tests.support.processes.router import MODEL, bearer, config_file, tenant, until, words

pytestmark = pytest.mark.anyio

KINDS = ("prompt_tokens", "cached_tokens", "completion_tokens")
CACHED = FirstTokenStats(3, 0, 0, 0, 0, "no_prefill")
PROMPT = words(10, 5)
MESSAGES = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 6}


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "baton_runtime.requests")
    return lambda: [json.loads(r.message) for r in caplog.records if r.name == "baton_runtime.requests"]


async def drains_once(job):
    job.emit(99 if job.request.output else 2, CACHED)
    if not job.done:
        job.fail("draining")


def usage_of(reply):
    """The reply's id and its three counts, from a body or a stream of any route."""
    assert reply.status_code == 200, reply.text
    texts = [line[6:] for line in reply.text.splitlines() if line.startswith("data: {")] or [reply.text]
    bodies = [each.get("response") or each.get("message") or each for each in map(json.loads, texts)]
    counts = {name: count for body in bodies for name, count in (body.get("usage") or {}).items()}
    details = counts.get("prompt_tokens_details") or counts.get("input_tokens_details") or {}
    apart = counts.get("cache_read_input_tokens", 0)  # Anthropic's input leaves these out
    prompt = counts.get("prompt_tokens", counts.get("input_tokens")) + apart
    output = counts.get("completion_tokens", counts.get("output_tokens", 0))
    return bodies[0].get("id"), (prompt, details.get("cached_tokens", apart), output)


async def counted(router, **labels):
    return tuple([await router.metric(f"baton_tenant_{kind}_total", **labels) for kind in KINDS])


def samples_of(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


async def test_the_metrics_and_the_log_add_up_to_the_replies_of_every_route(service, tmp_path, lines):
    config = config_file(tmp_path, tenant("search", "key-1"), tenant("ads", "key-2"))
    await service.start(ScriptedWorker(drains_once, adapters=("sql",)), live_config=config)
    last_chunk = {"stream": True, "stream_options": {"include_usage": True}}
    requests = [
        ("/v1/completions", {"prompt": [PROMPT, "t7"], "n": 3, "max_tokens": 4}),
        ("/v1/completions", {"prompt": PROMPT, "max_tokens": 9, "stop": "t18", **last_chunk}),
        ("/v1/chat/completions", MESSAGES),
        ("/v1/chat/completions", {**MESSAGES, "n": 2, **last_chunk}),
        ("/v1/messages", MESSAGES),
        ("/v1/messages", {**MESSAGES, "stream": True}),
        ("/v1/responses", {"input": PROMPT, "max_output_tokens": 5}),
        ("/v1/responses", {"input": PROMPT, "max_output_tokens": 5, "stream": True, "background": True}),
        ("/v1/embeddings", {"input": ["t1", "t2"]}),
    ]
    expected, by_id = {}, {}
    for name, key, model, some in [
        ("search", "key-1", MODEL, requests),
        ("search", "key-1", "sql", requests[:3]),
        ("ads", "key-2", "sql", requests[3:]),
    ]:
        totals = expected[name, model] = Counter()
        for path, body in some:
            reply = await service.http.post(path, json={"model": model, **body}, headers=bearer(key))
            reply_id, counts = usage_of(reply)
            if path == "/v1/embeddings":  # its reply does not tell of the cache
                counts = (counts[0], 2, 0)
            totals.update(dict(zip(KINDS, counts, strict=True)))
            by_id[reply_id] = name, model, counts
        await service.http.post("/tokenize", json={"model": model, "prompt": PROMPT}, headers=bearer(key))
    await until(lambda: sum(line["route"] == "background" for line in lines()) == 2)

    for (name, model), totals in expected.items():
        assert all(totals.values())
        assert await counted(service, tenant=name, model=model) == tuple(totals.values())
        own = [line["usage"] for line in lines() if (line["tenant"], line["model"]) == (name, model)]
        assert sum(map(Counter, own), Counter()) == totals
    del by_id[None]
    for reply_id, (name, model, counts) in by_id.items():
        (line,) = [line for line in lines() if line["id"] == reply_id and line["model"]]
        assert (line["tenant"], line["model"], tuple(line["usage"].values())) == (name, model, counts)
    metric = service.metric
    assert await counted(service) == tuple([await metric(f"baton_{kind}_total") for kind in KINDS])
    assert await metric("baton_tenant_requests_total") == await metric("baton_requests_total")
    assert await metric("baton_tenant_ttft_seconds_count", tenant="ads") == 6
    assert await metric("baton_model_ttft_seconds_count", model="sql") == 9
    for latency in ("ttft", "tpot", "request_duration"):
        whole = await metric(f"baton_{latency}_seconds_sum")
        for label in ("tenant", "model"):
            assert await metric(f"baton_{label}_{latency}_seconds_sum") == pytest.approx(whole)
    assert "key-" not in str(lines()) + (await service.http.get("/metrics")).text


async def test_a_client_that_leaves_has_used_what_was_computed(service, lines):
    await service.start(worker := ScriptedWorker(hold))
    waiting = await service.bare_request(prompt=PROMPT)
    await until(lambda: worker.jobs)
    waiting.close()
    await until(lines)
    assert await counted(service) == (0, 0, 0)
    opening = asyncio.create_task(
        service.client.chat.completions.create(model=MODEL, stream=True, **MESSAGES)
    )
    await until(lambda: len(worker.jobs) == 2)
    worker.jobs[1].emit(4, CACHED)
    async with await opening as stream:
        chunk = await anext(stream)
    (line,) = await until(lambda: lines()[1:])
    assert (line["id"], line["outcome"], tuple(line["usage"].values())) == (
        chunk.id,
        "disconnected",
        (5, 3, 4),
    )
    assert await counted(service, tenant="default", model=MODEL) == (5, 3, 4)


@pytest.mark.parametrize("routers", ["memory"], indirect=True)
async def test_a_background_response_counts_once_over_two_routers(routers, lines):
    worker = await routers.add_worker()
    one, other = await asyncio.gather(routers.add(), routers.add())
    response = await one.client.responses.create(
        model=MODEL, input=PROMPT, max_output_tokens=6, background=True
    )
    (job,) = await until(lambda: worker.jobs)
    job.emit(2, CACHED)
    async with await other.client.responses.retrieve(response.id, stream=True) as stream:
        await anext(event async for event in stream if event.type.endswith(".delta"))
    worker.script = drains_once
    one.router.leave(0, 0)
    await until(lambda: sum(line["route"] == "background" for line in lines()) == 2)
    assert [(line["route"], *line["usage"].values()) for line in lines() if line["id"] == response.id] == [
        ("/v1/responses", 0, 0, 0),
        ("background", 0, 0, 0),
        ("background", 5, 3, 6),
    ]
    ended = await other.http.get(f"/v1/responses/{response.id}", headers=bearer("unused"))
    assert await counted(other) == usage_of(ended)[1] == (5, 3, 6)


async def test_refusals_count_by_reason_and_no_client_makes_a_label(service, tmp_path, lines):
    tenants = tenant("few", concurrent_requests=1), tenant("slow", tokens_per_minute=10), tenant("free")
    worker = ScriptedWorker(max_running=1, max_queued=0)
    await service.start(worker, live_config=config_file(tmp_path, *tenants))
    assert [(await service.post("slow")).status_code for _ in range(3)][-1] == 429
    worker.script, before = hold, len(worker.jobs)
    running = service.post("few")
    await until(lambda: len(worker.jobs) > before)
    assert [(await service.post(key)).status_code for key in ("few", "free", "minted")] == [429, 429, 401]
    assert (await service.post("free", model="minted", user="minted")).status_code == 404
    await service.http.post(
        "/v1/messages", json={**MESSAGES, "model": "claude-minted"}, headers=bearer("free")
    )
    worker.jobs[-1].emit(8)
    await running

    text = (await service.http.get("/metrics")).text
    refusals = [s.labels for s in samples_of(text) if s.name == "baton_tenant_refusals_total"]
    reasons = {("slow", "tokens_per_minute"), ("few", "concurrent_requests"), ("free", "queue_full")}
    assert {(labels["tenant"], labels["reason"]) for labels in refusals} == reasons
    assert {(line["tenant"], line["refusal"]) for line in lines() if line["refusal"]} == reasons
    assert [line["tenant"] for line in lines() if line["status"] == 401] == [None]
    assert "minted" not in text + str(lines()) and 'tenant="default"' not in text


async def test_a_tenant_has_series_from_when_it_is_declared_until_it_is_removed(service, tmp_path):
    await service.start(worker := ScriptedWorker(), live_config=config_file(tmp_path, tenant("gone")))
    await service.text(key="gone")
    worker.script = hold
    running = service.post("gone")
    await until(lambda: len(worker.jobs) == 2)
    await service.configure(1, tenant("new"))
    worker.jobs[1].emit(8)
    assert (await running).status_code == 200
    samples = samples_of((await service.http.get("/metrics")).text)
    assert [(s.labels["tenant"], s.value) for s in samples if "tenant" in s.labels] == [("new", 0)] * 4
    assert await service.metric("baton_completion_tokens_total") == 16


def end_request(metrics, name, model, seconds=0.1):
    stats = RequestStats(RequestContext("id", Tenant(name)), "other", arrived_at=0, model=model)
    stats.first_token_at = stats.last_token_at = stats.tpot = seconds
    stats.completion_tokens = 1
    metrics.first_token(stats)
    metrics.ended(stats)


def test_a_histogram_is_cumulative_and_a_model_name_stays_text():
    metrics = usage.UsageMetrics(model := 'a "b"\\n\n%s {é} LABEL')
    metrics.declare(["a"])
    for seconds in (0.01, 0.1, 0.3, 7):
        end_request(metrics, "a", model, seconds)
    samples = samples_of(metrics.render().decode())
    assert {sample.labels["model"] for sample in samples if "model" in sample.labels} == {model}
    values = {
        s.labels.get("le", s.name[25:]): s.value for s in samples if s.name.startswith("baton_model_tpot")
    }
    buckets = {"0.02": 1, "0.05": 1, "0.1": 2, "0.2": 2, "0.5": 3, "+Inf": 4}
    assert values == {**buckets, "count": 4, "sum": pytest.approx(7.41)}


def test_series_grow_with_tenants_and_adapters_but_not_with_their_product():
    metrics, names = usage.UsageMetrics("base"), [f"tenant-{n}" for n in range(1000)]
    metrics.declare(names)
    for name in names:
        for model in ("base", *(f"adapter-{n}" for n in range(10))):
            end_request(metrics, name, model)
    series = [line for line in metrics.render().decode().splitlines() if not line.startswith("#")]
    assert len(series) <= 33 * len(names) + 4 * usage.MAX_ADAPTER_PAIRS + 25 * 11
    tokens = [int(line.split()[-1]) for line in series if line.startswith("baton_tenant_completion")]
    assert sum(tokens) == 11 * len(names)
    metrics.declare(["next"])  # which frees their pairs
    end_request(metrics, "next", "adapter-0")
    assert b'tenant="next",model="adapter-0"' in metrics.render()


def test_removed_adapters_keep_their_series_for_a_while_and_then_free_them_for_others():
    metrics, names = usage.UsageMetrics("base"), [f"old-{n}" for n in range(usage.MAX_ADAPTER_PAIRS + 1)]
    metrics.declare(["team"])
    for name in names:
        end_request(metrics, "team", name)
    metrics.keep_adapters(["old-0"], 0)
    assert metrics.render().count(b"baton_model_ttft_seconds_count") == usage.MAX_TIMED_ADAPTERS + 1
    end_request(metrics, "team", "old-1")  # its last request
    metrics.keep_adapters(["old-0"], usage.LINGER_SECONDS + 1)
    end_request(metrics, "team", "new")
    models = set(re.findall(r'model="(.*?)"', metrics.render().decode()))
    assert models == {"base", "old-0", "old-1", "new", usage.OTHER_ADAPTERS}
