"""`baton serve` with real processes and a real model."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from tests.cluster.driver import inference_service
from tests.cluster.model import model_folder
from tests.support.models.adapters import EVERYWHERE, write_adapter
from tests.support.paths import ROOT
from tests.support.processes.deployment import wait_until
from tests.support.processes.router import bearer
from tests.support.processes.serve import Launch, launch, survivors
from tests.support.specs import adapters_from

BATON = [sys.executable, "-m", "baton_operator"]
QUICKSTART = [*BATON, "serve", str(ROOT / "examples/quickstart.yaml"), "--port=0"]
KEY = "s3cret-key"


def workers(served: Launch) -> dict[str, dict]:
    try:
        listing = httpx.get(f"{served.url}/workers", headers={"Authorization": f"Bearer {KEY}"}).json()
    except httpx.TransportError:
        return {}
    return {worker["role"]: worker for worker in listing if worker["ready"]}


def run_curl(served: Launch) -> str:
    environment = os.environ | {"BATON_API_KEY": KEY}
    reply = subprocess.run(served.curl, shell=True, env=environment, capture_output=True, check=True)
    return json.loads(reply.stdout)["choices"][0]["text"]


def test_a_manifest_is_served_restarted_and_drained(tmp_path: Path) -> None:
    (tmp_path / "my model").symlink_to(model_folder())
    with launch([*QUICKSTART, "--model=my model", f"--api-key={KEY}"], tmp_path) as served:
        served.await_ready()
        assert run_curl(served)
        assert httpx.get(f"{served.url}/v1/models").status_code == 401
        assert "[prefill-0] " in served.log.read_text()
        assert KEY not in served.log.read_text()
        assert not any(KEY in " ".join(child.cmdline()) for child in served.descendants())

        table = subprocess.check_output([*BATON, "status", served.url, f"--api-key={KEY}"], text=True)
        assert "prefill-0" in table and "decode-0" in table

        dead = workers(served)["decode"]["pid"]
        [router] = [child for child in served.descendants() if "router" in child.cmdline()]
        os.kill(dead, signal.SIGKILL)
        router.kill()
        served.await_output("decode-0 was killed by signal 9; restarting")
        served.wait_until(lambda: workers(served).keys() == {"prefill", "decode"})
        assert workers(served)["decode"]["pid"] != dead

        children = served.descendants()
        request = {"model": "my model", "prompt": "One", "max_tokens": 24, "ignore_eos": True, "stream": True}
        headers = {"Authorization": f"Bearer {KEY}"}
        with httpx.stream(
            "POST", f"{served.url}/v1/completions", json=request, headers=headers, timeout=60
        ) as reply:
            lines = filter(None, reply.iter_lines())
            next(lines)
            os.killpg(served.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
            *_, last, done = lines
        assert json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"] == "length"
        assert done == "data: [DONE]"
        assert served.process.wait(20) == 0
        assert survivors(children, timeout=0) == []


@pytest.mark.slow
def test_a_key_that_is_edited_in_the_file_counts_at_once_and_after_a_restart(
    tmp_path: Path, tiny_model: str
) -> None:
    def status(key: str) -> int | None:
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{served.url}/v1/models", headers=bearer(key), verify=False).status_code

    example, file = (ROOT / "examples/tenants.yaml").read_text(), tmp_path / "tenants.yaml"
    file.write_text(example)
    with launch([*BATON, "serve", str(file), f"--model={tiny_model}", "--port=0"], tmp_path) as served:
        served.await_ready()
        assert "Bearer $KEY" in served.curl and "BATON_API_KEY" not in served.log.read_text()
        old, children = "example-search-key", served.descendants()
        assert [status(key) for key in ("", KEY, old, "example-reports-key")] == [401, 401, 200, 200]
        request = {"prompt": [5], "max_tokens": 200, "ignore_eos": True, "stream": True}
        url = f"{served.url}/v1/completions"
        with httpx.stream("POST", url, json=request, headers=bearer(old), timeout=60) as reply:
            file.write_text(example.replace(old, KEY))
            served.await_output("the router has the edited tenants, keys and adapters")
            assert (status(old), status(KEY)) == (401, 200)
            assert '"length"' in reply.read().decode()
        assert {*served.descendants()} >= {*children}

        next(child for child in children if "router" in child.cmdline()).kill()
        served.await_output("router was killed")
        served.wait_until(lambda: status(KEY) == 200)
        assert (status(old), status("")) == (401, 401)
        assert KEY not in served.log.read_text()


@pytest.mark.slow
def test_adapters_follow_the_file_and_a_bad_one_fails_alone(tmp_path: Path, tiny_model: str) -> None:
    def declare(**sources: str) -> None:
        spec = {"model": tiny_model, "prefill": {"replicas": 0}} | adapters_from(**sources)
        file.write_text(json.dumps(inference_service("chat", **spec)))

    def text(model: str) -> str | int:
        request = {"model": model, "prompt": [5, 6], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        reply = httpx.post(f"{served.url}/v1/completions", json=request, verify=False, timeout=60)
        return reply.json()["choices"][0]["text"] if reply.is_success else reply.status_code

    for seed in (1, 2):
        write_adapter(tmp_path / f"v{seed}", tiny_model, seed, **EVERYWHERE)
    file = tmp_path / "chat.json"
    declare(sql="v1", fixed="./absent", bad="./absent")
    with launch([*BATON, "serve", str(file), "--lora=fixed=v2", "--port=0"], tmp_path) as served:
        served.await_ready()
        assert "[baton] adapter bad failed: " in served.log.read_text()
        children, first, second = served.descendants(), text("sql"), text("fixed")
        assert len({first, second, text(tiny_model)}) == 3
        table = subprocess.check_output([*BATON, "status", served.url], text=True)
        assert " 2/3 " in table and "adapter bad failed on 1 of 1 workers: " in table

        declare(sql="./v2", bad="v1")
        served.await_output(r"adapter sql is loaded from \S+/v2")
        served.await_output("adapter bad is loaded")
        assert [text(name) for name in ("sql", "bad", "fixed")] == [second, first, second]
        declare(sql="pvc://adapters/sql")
        served.await_output("adapter sql failed: its earlier version still serves; .* only in a cluster")
        served.await_output("adapter bad is removed")
        assert [text(name) for name in ("sql", "bad", "fixed")] == [second, 404, second]
        assert {*served.descendants()} >= {*children}


@pytest.mark.slow
def test_a_bad_adapter_of_a_flag_ends_the_start(tmp_path: Path, tiny_model: str) -> None:
    (tmp_path / "adapter_config.json").write_text('{"use_dora": true}')
    with launch([*BATON, "serve", tiny_model, "--lora=sql=.", "--port=0"], tmp_path) as served:
        assert served.process.wait(120) == 1
        assert "error: adapter 'sql': use_dora True is not supported" in served.log.read_text()


@pytest.mark.slow
def test_a_replica_that_loses_a_rank_is_restarted_whole(tmp_path: Path, tiny_model: str) -> None:
    with launch([*BATON, "serve", tiny_model, "--tp-size=2", "--port=0"], tmp_path) as served:
        served.await_ready()
        text, leader = run_curl(served), psutil.Process(workers(served)["decode"]["pid"])
        [follower] = leader.children()
        follower.kill()
        served.await_output(r"the replica stops: .*rank 1(?s:.*)decode-0 exited with status 1; restarting")
        wait_until(lambda: workers(served), "it serves again")
        assert survivors([leader, follower], timeout=0) == []
        assert run_curl(served) == text


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_a_signal_during_loading(tmp_path: Path, number: signal.Signals) -> None:
    with launch(QUICKSTART, tmp_path, os.environ | {"TMPDIR": str(tmp_path)}) as served:
        served.await_output(r"\[router\] ")
        children = served.descendants()
        assert len(children) >= 3
        served.process.send_signal(number)
        served.process.wait(10)
        assert survivors(children) == []
        assert "Traceback" not in served.log.read_text()


@pytest.mark.slow
def test_it_can_go_with_a_parent_that_is_killed(tmp_path: Path) -> None:
    with launch(["sh", "-c", f"{shlex.join(QUICKSTART)} --exit-with-parent; true"], tmp_path) as shell:
        shell.await_output(r"\[router\] ")
        children = shell.descendants()
        shell.process.kill()
        assert survivors(children) == []


@pytest.mark.slow
def test_a_model_that_cannot_work_stops_it_with_the_workers_message(tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text('{"architectures": ["BloomForCausalLM"], "model_type": "bloom"}')
    done = subprocess.run([*BATON, "serve", str(tmp_path), "--port=0"], capture_output=True, text=True)
    assert done.returncode == 1
    last = done.stderr.splitlines()[-1]
    assert last.startswith("error: decode-0: ") and "BloomForCausalLM" in last
    assert "restarting" not in done.stderr


def test_a_busy_port_is_refused_before_anything_starts() -> None:
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        done = subprocess.run([*QUICKSTART, f"--port={port}"], capture_output=True, text=True)
    assert done.returncode == 1
    [line] = done.stderr.splitlines()
    assert line.startswith(f"error: cannot listen on 127.0.0.1:{port}: Address already in use")
