"""The command, against a scripted server."""

import json
import signal
import socket
import subprocess
import sys
import time

import pytest
from aiohttp import web

from baton_runtime.options import API_KEY_ENV
from baton_runtime.tools.bench import workload
from tests.support.fakes.openai_server import DONE, FINISH, TOKEN, answer, event, usage
from tests.support.processes.deployment import wait_until


def test_a_closed_loop_holds_its_concurrency_and_leaves_the_warm_up_out(server, bench):
    def script(number, body):
        while server.peak < 3:
            yield 0.01
        yield from answer(body)

    server.script = script
    result = bench(f"{server.url} --concurrency 3 --requests 9 --prompt-tokens 40 --output-tokens 20")
    assert server.peak == 3
    assert [body["max_tokens"] for body in server.bodies] == [8] * 3 + [20] * 9
    assert len({tuple(body["prompt"]) for body in server.bodies}) == 12
    assert result["tokens"] == {"prompt": 360, "cached": None, "output": 180}


def test_an_open_loop_does_not_wait_for_answers(server, bench):
    def script(number, body):
        while len(server.bodies) < 120:
            yield 0.05
        yield from answer(body)

    server.script = script
    assert bench(f"{server.url} --rate 1000 --requests 120 --warmup 0 --timeout 20s")["failures"] == {}


def test_tokens_are_the_servers_count_and_ttft_waits_for_the_first_of_them(server, bench):
    role = event(choices=[{"delta": {"role": "assistant"}}])
    token = event(choices=[{"delta": {"content": "five tokens in one event"}}])
    server.script = lambda *_: [role, 0.1, token, 0.2, FINISH, usage(77, 5), DONE]
    result = bench(f"{server.url} --requests 1 --warmup 0 --prompt-format chat --ttft 99ms")
    assert server.routes == ["/v1/chat/completions"]
    assert result["tokens"] == {"prompt": 77, "cached": None, "output": 5}
    ttft, tpot, e2e = (result[name]["max"] for name in ("ttft_ms", "tpot_ms", "e2e_ms"))
    assert ttft >= 100 and e2e >= 300
    assert tpot == pytest.approx((e2e - ttft) / 4, abs=0.001)
    assert result["goodput"] == {"requests_per_s": 0, "attainment": 0}
    assert any("1 of 1 answers were shorter" in warning for warning in result["warnings"])


def test_a_late_client_warns_and_counts_its_delay_as_latency(server, bench, monkeypatch):
    bodies = workload.bodies

    def stalled(*arguments):
        time.sleep(0.3)
        yield from bodies(*arguments)

    monkeypatch.setattr(workload, "bodies", stalled)
    result = bench(f"{server.url} --rate 100 --requests 5 --warmup 0")
    assert result["ttft_ms"]["p50"] >= 250
    assert any("fell behind" in warning for warning in result["warnings"])


def test_a_trace_is_sorted_limited_and_sped_up(server, bench, tmp_path):
    rows = ["2023-11-16 19:00:00,30,3", "2023-11-16 18:00:00,10,0", "2023-11-16 18:05:00,20,2"]
    (tmp_path / "t.csv").write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    start = time.perf_counter()
    result = bench(f"{server.url} --trace {tmp_path}/t.csv --speed 1000 --requests 2 --warmup 0")
    assert [(len(body["prompt"]), body["max_tokens"]) for body in server.bodies] == [(10, 1), (20, 2)]
    assert server.times[1] - start >= 0.299
    assert [result["settings"][name] for name in ("trace", "speed", "requests")] == ["t.csv", 1000, 2]


def test_text_prompts_share_one_of_the_prefixes_and_nothing_more(server, bench):
    shape = "--prompt-tokens 30 --prefix-tokens 20 --prefixes 3"
    bench(f"{server.url} {shape} --prompt-format text --requests 30 --warmup 0 --seed 0")
    prompts = [tuple(body["prompt"].split()) for body in server.bodies]
    assert {len(prompt) for prompt in prompts} == {30}
    assert len({prompt[:20] for prompt in prompts}) == 3
    assert len({prompt[20:] for prompt in prompts}) == 30


def test_extra_body_sets_and_removes_fields(server, bench):
    bench(
        f"""{server.url} --requests 1 --warmup 0 --extra-body '{{"temperature": 0.7, "ignore_eos": null}}'"""
    )
    assert server.bodies[0]["temperature"] == 0.7
    assert "ignore_eos" not in server.bodies[0]


def test_failures_are_counted_by_cause_and_miss_the_targets(server, bench):
    scripts = [
        web.json_response({"error": {"message": "every queue is full"}}, status=429),
        web.Response(status=429, text="slow down"),
        web.Response(status=307, headers={"Location": "/v1/elsewhere"}),
        [TOKEN, *[TOKEN] * 50, event(error={"message": "the worker died"}), DONE],
        [TOKEN, None],
        [TOKEN],
        [TOKEN, FINISH, DONE],
        [b"data: {broken\n\n"],
        web.json_response({"choices": [{"text": "not streamed"}]}),
        [TOKEN, FINISH, usage(4, 2), DONE],
    ]
    server.script = lambda number, _: scripts[number]
    result = bench(f"{server.url} --concurrency 1 --requests 10 --warmup 0 --ttft 1h", status=1)
    counts = {cause: failure["count"] for cause, failure in result["failures"].items()}
    assert counts == {
        "http_429": 2,
        "http_307": 1,
        "stream_error": 1,
        "disconnected": 2,
        "no_usage": 1,
        "bad_stream": 2,
    }
    assert result["failures"]["http_429"]["example"] == "every queue is full"
    assert result["failures"]["stream_error"]["example"] == "the worker died"
    assert result["tokens"]["output"] == 2
    assert result["goodput"]["attainment"] == 0.1


def test_a_silent_server_times_out(server, command):
    server.script = lambda *_: [TOKEN, 60]
    printed = command(f"{server.url} --requests 2 --warmup 0 --timeout 2s --model scripted", status=1).out
    assert "0 succeeded, 2 failed" in printed
    assert "2 timeout: the server sent nothing for 2 s" in printed


def test_a_closed_port_is_named_before_the_run(command):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        assert f"cannot reach http://{address}/v1/models" in command(address, status=1).err
        assert f"{address}/v1 failed; connect:" in command(f"{address} --model m", status=1).err


def test_the_key_comes_from_the_flag_or_the_environment_and_is_never_printed(server, command, monkeypatch):
    server.key = "s3cret"
    line = f"{server.url} --requests 1 --warmup 0 --json"
    assert "needs an API key" in command(line, status=1).err
    monkeypatch.setenv(API_KEY_ENV, "s3cret\n")
    assert "s3cret" not in "".join(command(line))
    assert "refused the API key" in command(f"{line} --api-key other", status=1).err


def test_the_default_model_is_not_one_of_its_adapters(server, command):
    server.adapters = ["sql"]
    command(f"{server.url} --requests 1 --warmup 0")
    assert {body["model"] for body in server.bodies} == {"scripted"}


def test_one_of_several_models_must_be_named(server, command):
    server.models = ["a", "b"]
    assert "lists a, b; name one with --model" in command(server.url, status=1).err
    command(f"{server.url} --model b --requests 1")
    assert {body["model"] for body in server.bodies} == {"b"}


@pytest.mark.parametrize("path", ["/", "/v1", "/v1/", "/v1/chat/completions"])
def test_the_url_may_be_a_base_or_a_route(server, bench, path):
    assert bench(f"{server.url}{path} --requests 1 --warmup 0")["settings"]["url"] == f"{server.url}/v1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ttft 500", "'500' is not a duration"),
        ("--rate nan", "'nan' is not a number above 0"),
        ("--requests 0", "'0' is not a whole number of 1 or more"),
        ("--rate 1 --concurrency 2", "not allowed with"),
        ("--model \udcff", "must be UTF-8"),
        ("--speed 2", "--speed needs --trace"),
        ("--prefixes 2", "--prefixes needs --prefix-tokens"),
        ("--trace t.csv --output-tokens 5", "--output-tokens does not go with --trace"),
        ("--prefix-tokens 2000", "2000 is more than --prompt-tokens 1024"),
        ("--extra-body []", "'[]' is not a JSON object"),
        ("""--extra-body '{"stream": false}'""", "sets stream itself"),
        ("""--extra-body '{"n": 4}'""", "TPOT is that of one answer"),
        ("--prompt-tokens 1000000000000", "'1000000000000' is more than 100,000,000"),
        ("--warmup 99999999999999999999", "is more than 100,000,000"),
    ],
)
def test_flags_that_cannot_work_are_refused(server, command, flags, message):
    assert message in command(f"{server.url} {flags}", status=2).err


def test_ctrl_c_prints_what_has_finished(server):
    server.script = lambda number, body: answer(body) if number < 3 else [TOKEN, 60]
    flags = [server.url, "--concurrency=2", "--warmup=0", "--json"]
    command = [sys.executable, "-m", "baton_runtime.tools.bench", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        wait_until(lambda: len(server.bodies) == 5 or child.poll() is not None, "both requests hang")
        child.send_signal(signal.SIGINT)
        out, err = child.communicate()
    result = json.loads(out)
    assert (child.returncode, result["interrupted"], result["format_version"]) == (130, True, 1)
    assert result["requests"] == {"succeeded": 3, "failed": 0, "unfinished": 2}
    assert err.startswith("warning: interrupted")
    assert all(line.startswith("warning: ") for line in err.splitlines())  # no progress bar, no traceback
