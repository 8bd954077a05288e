"""The parser and the arithmetic, on times that the test gives."""

import statistics
from itertools import pairwise

import msgspec
import pytest

from baton_runtime.tools.bench.client import AnsweredRequest, FailedRequest
from baton_runtime.tools.bench.flags import parse_run, settings_of
from baton_runtime.tools.bench.load import RunRecord
from baton_runtime.tools.bench.stream import ReportedUsage, TimedStream
from baton_runtime.tools.bench.summary import summarise
from baton_runtime.tools.bench.workload import synthetic
from tests.support.fakes.openai_server import DONE, FINISH, TOKEN, event, usage


def settings(line=""):
    flags = parse_run(["127.0.0.1", *line.split()])
    return settings_of(flags, "model", flags.requests)


def answered(ttft, e2e, tokens):
    return AnsweredRequest(ttft, e2e, ReportedUsage(100, tokens), tokens)


def read(chunks):
    stream = TimedStream()
    for now, chunk in enumerate(chunks):
        stream.feed(chunk, now)
    return stream.finish()


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_comments_and_a_chats_role_are_not_the_first_token(field):
    role, token = (
        event(choices=[{"delta": d}]) for d in ({"role": "assistant", "content": ""}, {field: "a"})
    )
    assert read([b": ping\n\n", role, token, token, usage(3, 2) + DONE]) == (2, 4, ReportedUsage(3, 2))


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_events_may_be_cut_at_any_byte(newline):
    data = (TOKEN * 600 + FINISH + usage(3, 600) + DONE).replace(b"\n", newline).replace(b"data: ", b"data:")
    chunks = [data[index : index + 1] for index in range(len(data))]
    assert read(chunks) == (data.index(b"\n"), len(data) - 1, ReportedUsage(3, 600))


def test_the_usage_of_a_long_stream_is_found_wherever_its_buffer_was_last_trimmed():
    for tokens in range(880, 1000):
        chunks = [TOKEN] * tokens + [FINISH, usage(3, tokens), DONE]
        assert read(chunks) == (0, tokens + 2, ReportedUsage(3, tokens))


def test_latencies_throughput_and_goodput():
    record = RunRecord(sent=6, seconds=10)
    record.answered = [
        answered(0.1, 0.5, 11),  # within both targets
        answered(0.2, 0.2, 1),  # has no TPOT, so its TTFT decides
        answered(0.3, 0.9, 11),  # 60 ms a token
        answered(0.6, 0.8, 11),  # a late first token
    ]
    record.failed = [FailedRequest("http_429", "full")]
    result = msgspec.to_builtins(summarise(settings("--ttft 0.5s --tpot 50ms"), record))
    assert result["requests"] == {"succeeded": 4, "failed": 1, "unfinished": 1}
    assert result["ttft_ms"] == {"mean": 300, "p50": 250, "p95": 555, "p99": 591, "max": 600}
    assert result["tpot_ms"] == {"mean": 40, "p50": 40, "p95": 58, "p99": 59.6, "max": 60}
    assert result["e2e_ms"] == {"mean": 600, "p50": 650, "p95": 885, "p99": 897, "max": 900}
    assert result["tokens"] == {"prompt": 400, "cached": None, "output": 34}
    assert result["throughput"] == {
        "requests_per_s": 0.4,
        "prompt_tokens_per_s": 40,
        "output_tokens_per_s": 3.4,
    }
    assert result["goodput"] == {"requests_per_s": 0.2, "attainment": 2 / 5}
    assert result["warnings"] == []
    assert summarise(settings("--tpot 50ms"), record).goodput.attainment == 3 / 5
    assert summarise(settings(), record).goodput is None


def test_a_client_that_fills_its_core_says_so():
    (warning,) = summarise(settings(), RunRecord(seconds=10, cpu_seconds=9.5)).warnings
    assert "95% of a core" in warning


def test_arrivals_are_seeded_and_exponential_at_the_rate_asked():
    def times(seed):
        return [request.at for request in synthetic(settings(f"--rate 50 --requests 5000 --seed {seed}"))]

    gaps = [later - earlier for earlier, later in pairwise(times(0))]
    assert statistics.mean(gaps) == pytest.approx(1 / 50, rel=0.005)
    assert statistics.stdev(gaps) == pytest.approx(1 / 50, rel=0.05)
    assert times(0) == times(0) != times(1)
