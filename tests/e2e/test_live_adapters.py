"""Adapters that are added, changed, broken and removed under traffic, on real workers, against PEFT."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import msgspec
import pytest

from baton_runtime.live_config import DeclaredAdapter, LiveConfig, config_signature
from tests.support.models.adapters import EVERYWHERE, with_adapter, write_adapter
from tests.support.models.checkpoints import ids_of, random_prompts
from tests.support.models.families import uncached
from tests.support.processes.deployment import MODEL_NAME, SECRET, wait_until
from tests.support.processes.failpoints import Failpoint
from tests.support.processes.fleet import Fleet

pytestmark = pytest.mark.slow

SHORT, LONG = random_prompts(20, 140)  # only the long one is handed off
TOKENS = 4
VERSIONS = 4  # of which a pool holds two


class Service:
    """One decode and one prefill worker, the second of two ranks. Both began without any adapter."""

    def __init__(self, deployment, model, sources):
        self.deployment, self.sources, self._serials = deployment, sources, itertools.count(1)
        self._answer = cache(lambda source, prompt, n: uncached(with_adapter(model, source), list(prompt), n))

    def declare(self, **sources):
        adapters = tuple(DeclaredAdapter(name, str(source)) for name, source in sources.items())
        body = msgspec.json.encode(LiveConfig(next(self._serials), adapters=adapters))
        headers = {"Authorization": f"Bearer {config_signature(SECRET, body)}"}
        self.deployment.http.put(
            f"{self.deployment.url}/config", content=body, headers=headers
        ).raise_for_status()

    def expected(self, version, prompt, tokens=TOKENS):
        return self._answer(None if version is None else self.sources[version], tuple(prompt), tokens)

    def ask(self, name, prompt):
        return ids_of(self.deployment.complete(prompt, TOKENS, model=name))

    def stop_after(self, worker, steps):
        return Failpoint(self.deployment.failpoint_folder, worker.pid, "step", steps, 1)

    def states(self, name):
        return [row["adapter_states"].get(name, {}) for row in self.deployment.workers()]

    def wait_for(self, name, *states, unlike=None):
        """Until every worker has it in one of these states, and not with that id. Returns its id."""

        def holds():
            now = self.states(name)
            return (
                all(each.get("state") in states and (not unlike or each["id"] != unlike) for each in now)
                and now
            )

        return wait_until(holds, f"{name} is {states}")[0]["id"]

    @contextmanager
    def traffic(self, **allowed):
        """Each model is asked without a pause, and every answer must be that of one of its versions."""
        done = threading.Event()
        wanted = {
            (n, len(p)): [self.expected(v, p) for v in allowed[n]] for n in allowed for p in (SHORT, LONG)
        }

        def keep_asking(name):
            for prompt in itertools.cycle([SHORT, LONG]):
                assert self.ask(name, prompt) in wanted[name, len(prompt)]
                if done.wait(0.02):
                    return

        with ThreadPoolExecutor() as threads:
            clients = [threads.submit(keep_asking, name) for name in allowed]
            try:
                yield
            finally:
                done.set()
        for client in clients:
            client.result()


@pytest.fixture(scope="module")
def running(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    sources = [write_adapter(folder / str(seed), tiny_model, seed, **EVERYWHERE) for seed in range(VERSIONS)]
    pool_gib = 2.5 * (folder / "0" / "adapter_model.safetensors").stat().st_size / 2**30
    with Fleet(folder, tiny_model, transfer_backend="local", max_total_tokens=4096) as deployment:
        deployment.add_worker("decode", lora_pool_gib=pool_gib)
        deployment.add_worker("prefill", pp_size=2, lora_pool_gib=pool_gib / 2)
        service = Service(deployment, tiny_model, sources)
        for prompt in SHORT, LONG:
            assert len({tuple(service.expected(v, prompt)) for v in (None, *range(VERSIONS))}) == VERSIONS + 1
        deployment.wait_ready()
        yield service


@pytest.fixture
def service(running):
    """No test restarts a worker, or leaves an adapter pinned."""
    before = {row["incarnation"] for row in running.deployment.workers()}
    yield running
    rows = running.deployment.settled()
    assert {row["incarnation"] for row in rows} == before
    assert not any(row["adapter_pool_bytes_in_use"] for row in rows)


def test_an_adapter_is_added_changed_broken_and_removed_under_traffic(service, tmp_path):
    deployment, sources = service.deployment, service.sources
    broken = shutil.copytree(sources[2], tmp_path / "broken")
    (broken / "adapter_model.safetensors").write_bytes(b"half a copy")
    with service.traffic(**{MODEL_NAME: [None]}):
        assert deployment.post(SHORT, 1, model="sql").status_code == 404
        service.declare(sql=sources[0])
        assert service.ask("sql", SHORT) == service.expected(0, SHORT)  # it waits for the load
        first = service.wait_for("sql", "loaded", "pooled")
        assert service.ask("sql", LONG) == service.expected(0, LONG)
        with service.traffic(sql=[0, 1]):
            service.declare(sql=sources[1])
            second = service.wait_for("sql", "loaded", "pooled", unlike=first)
        with service.traffic(sql=[1]):  # though the old version's KV of the same prompts is cached
            service.declare(sql=broken, bad=broken)
            refusal = deployment.post(SHORT, 1, model="bad")
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "adapter_failed")
            assert "adapter_model.safetensors" in refusal.text
            assert service.wait_for("sql", "failed") == second
        shutil.copytree(sources[2], broken, dirs_exist_ok=True)
        service.wait_for("bad", "loaded")
    pause, stream = service.stop_after(deployment.decodes[0], 4), deployment.stream(LONG, 12, model="bad")
    text = next(stream)
    service.declare()
    shutil.rmtree(broken)
    wait_until(lambda: not any(service.states("bad")), "the workers have removed it")
    assert deployment.post(SHORT, 1, model="bad").status_code == 404
    pause.release()
    assert ids_of(text + "".join(stream)) == service.expected(2, LONG, 12)
    assert [card["id"] for card in deployment.http.get(f"{deployment.url}/v1/models").json()["data"]] == [
        MODEL_NAME
    ]


def test_more_adapters_are_in_use_than_a_pool_holds(service):
    service.declare(**{f"v{n}": source for n, source in enumerate(service.sources)})
    for version in range(VERSIONS):
        service.wait_for(f"v{version}", "loaded", "pooled")
    before = {row["role"]: row for row in service.deployment.settled()}
    asked = [(version, prompt) for prompt in (SHORT, LONG[::-1], SHORT) for version in range(VERSIONS)]
    with ThreadPoolExecutor(len(asked)) as threads:
        answers = list(threads.map(lambda each: service.ask(f"v{each[0]}", each[1]), asked))
    assert answers == [service.expected(*each) for each in asked]
    for row in service.deployment.settled():
        assert row["adapter_evictions"] > before[row["role"]]["adapter_evictions"]
        assert row["prefill_tokens"] > before[row["role"]]["prefill_tokens"]
        assert [each["state"] for each in row["adapter_states"].values()].count("pooled") < VERSIONS


def test_a_version_that_no_prefill_worker_has_is_served_and_resumed_after_a_change(service, tmp_path):
    """Only a new decode worker has it, and `always` does not keep that one from computing the prompt."""
    deployment, model = service.deployment, service.deployment.model
    source = write_adapter(tmp_path / "own", model, 9, **EVERYWHERE)
    service.declare()
    own = deployment.add_worker("decode", f"--lora=own={source}", disaggregate="always")
    deployment.wait_ready()
    assert deployment.row(own)["adapters"] == ["own"]
    service.stop_after(own, 4)
    stream = deployment.stream(SHORT, 12, model="own")
    text = next(stream)
    service.declare(own=service.sources[0])
    own.kill()
    assert ids_of(text + "".join(stream)) == uncached(with_adapter(model, source), SHORT, 12)
    assert service.ask("own", SHORT) == service.expected(0, SHORT)
