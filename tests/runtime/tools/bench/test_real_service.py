"""`baton bench` against a real router and worker."""

import json

import pytest

from tests.support.processes.deployment import MODEL_NAME, ForkedDeployment

SMALL = "--requests 6 --prompt-tokens 96 --output-tokens 5"


@pytest.fixture(scope="module")
def service(tiny_model, tmp_path_factory):
    with ForkedDeployment(
        tmp_path_factory.mktemp("bench"), tiny_model, page_size=16, max_total_tokens=8192
    ) as made:
        made.add_worker("decode")
        yield made.wait_ready()


@pytest.mark.parametrize("prompt_format", ["tokens", "text", "chat"])
def test_every_prompt_format_is_answered_at_the_size_asked(service, bench, prompt_format):
    result = bench(f"{service.url} {SMALL} --concurrency 3 --prompt-format {prompt_format} --ttft 1h")
    assert result["settings"]["model"] == MODEL_NAME
    assert result["requests"] == {"succeeded": 6, "failed": 0, "unfinished": 0}
    assert (result["tokens"]["prompt"], result["tokens"]["output"]) == (6 * 96, 6 * 5)
    assert result["goodput"]["attainment"] == 1


def test_only_a_repeated_seed_meets_an_earlier_runs_cache(service, bench):
    first, second = (bench(f"{service.url} {SMALL} --rate 200") for _ in range(2))
    again = bench(f"{service.url} {SMALL} --rate 200 --seed {first['settings']['seed']}")
    assert first["tokens"]["cached"] == second["tokens"]["cached"] == 0
    assert again["tokens"]["cached"] >= 6 * (96 - 16)


def test_a_shared_prefix_is_computed_once_within_the_run(service, bench):
    assert bench(f"{service.url} {SMALL} --concurrency 1 --prefix-tokens 64")["tokens"]["cached"] == 5 * 64


def test_a_trace_shares_its_blocks_and_its_overlong_request_is_counted_as_failed(service, bench, tmp_path):
    rows = [(0, 600, [7, 8]), (1, 5000, list(range(10, 20))), (2, 600, [7, 9])]
    lines = [{"timestamp": t, "input_length": n, "output_length": 2, "hash_ids": ids} for t, n, ids in rows]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    # Block 7 is cached first, since whether two requests in flight share it depends on timing.
    assert bench(f"{service.url} --trace {tmp_path}/trace --seed 1 --requests 1")["tokens"]["cached"] == 0
    result = bench(f"{service.url} --trace {tmp_path}/trace --seed 1", status=1)
    assert result["tokens"] == {"prompt": 1200, "cached": 592 + 512, "output": 4}
    assert result["failures"]["http_400"]["count"] == 1
    assert "4096" in result["failures"]["http_400"]["example"].replace(",", "")
