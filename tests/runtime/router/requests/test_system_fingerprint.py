"""What replies and `/workers` say of determinism, and the KV that deterministic requests may find."""

import pytest

from baton_runtime.determinism import WORKERS_DIFFER, Determinism
from baton_runtime.tools.status import table
from tests.support.fakes.worker import ScriptedWorker, hold
from tests.support.processes.router import MODEL, events, until

pytestmark = pytest.mark.anyio

H100, H200 = ({"numerics": name, "nondeterminism": ""} for name in ("h100", "h200"))
EXACT = Determinism("h100", "")


async def test_both_completion_routes_have_it_whole_and_in_every_chunk(service):
    await service.start(worker := ScriptedWorker(**H100))
    row, found = await service.listed(worker), []
    chat = {"messages": [{"role": "user", "content": "t10"}]}
    for path, body in ("completions", {"prompt": [10]}), ("chat/completions", chat):
        body |= {"model": MODEL, "max_tokens": 3}
        found.append((await service.http.post(f"/v1/{path}", json=body)).json())
        streamed = body | {"stream": True, "stream_options": {"include_usage": True}}
        found += events((await service.http.post(f"/v1/{path}", json=streamed)).text)
    assert {each["system_fingerprint"] for each in (row, *found)} == {EXACT.system_fingerprint()}
    assert (row["deterministic"], row["nondeterminism"]) == (True, None)


@pytest.mark.parametrize(
    ("prefill", "why"), [(H200, WORKERS_DIFFER), (H100 | {"nondeterminism": "it is off"}, "it is off")]
)
async def test_roles_that_differ_promise_nothing_and_cache_apart(service, prefill, why):
    await service.start(decode := ScriptedWorker(**H100))
    exact = (await service.post()).json()["system_fingerprint"]
    await service.add(ScriptedWorker(role="prefill", **prefill))
    mixed = (await service.post()).json()["system_fingerprint"]
    assert mixed.endswith("_inexact") and not exact.endswith("_inexact")
    assert [job.request.params.cache_salt for job in decode.jobs] == [EXACT.cache_salt(b""), b""]
    rows = (await service.http.get("/workers")).json()
    assert [(row["deterministic"], row["nondeterminism"]) for row in rows] == [(False, why)] * 2
    assert table(rows).endswith(f"not deterministic: {why}")


@pytest.mark.parametrize("spares", [[H200], [H200, H100, H200]], ids=["unlike", "alike"])
async def test_a_stream_resumes_on_a_worker_like_its_first_or_else_says_so(service, spares):
    await service.start(first := ScriptedWorker(hold, **H100))
    reply = service.post(stream=True)
    await until(lambda: first.jobs)
    first.jobs[0].emit()
    spares = [await service.add(ScriptedWorker(**info)) for info in spares]
    await first.stop()
    seen = [chunk["system_fingerprint"] for chunk in events((await reply).text)]
    ((resumed, job),) = [(spare, job) for spare in spares for job in spare.jobs]
    assert seen[0] == EXACT.system_fingerprint()
    if len(spares) > 1:
        assert (resumed.info.numerics, set(seen)) == ("h100", {seen[0]})
        assert job.request.params.cache_salt == EXACT.cache_salt(b"")
    else:
        assert (set(seen), seen[-1]) == ({seen[0], seen[-1]}, f"{seen[0]}_inexact")
        assert job.request.params.cache_salt == b""


def test_adapters_numerics_and_salts_each_have_their_own():
    other = Determinism("h200", "")
    assert len({each.system_fingerprint(adapter) for each in (EXACT, other) for adapter in ("", "a")}) == 4
    assert len({each.cache_salt(salt) for each in (EXACT, other) for salt in (b"", b"a")}) == 4
