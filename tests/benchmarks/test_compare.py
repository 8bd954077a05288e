import json
import random

import pytest
from aiohttp import web

from benchmarks import compare
from tests.support.fakes.openai_server import DONE, FINISH, TOKEN, Server, usage


@pytest.fixture
def servers():
    pair = Server(), Server()
    yield pair
    for server in pair:
        server.close()


def test_both_servers_get_the_same_requests_and_no_round_repeats_a_prompt(servers, tmp_path, capsys):
    urls, file = [servers[0].url, servers[1].url + "/v1/"], tmp_path / "figures.json"
    compare.main([*urls, "--workloads", "single,prefill", "--rounds", "2", "--json", str(file)])

    first, second = (sorted(tuple(body["prompt"]) for body in server.bodies) for server in servers)
    assert first == second
    assert len(set(first)) == len(first) == 2 * (1 + 3 + 8 + 24)
    ours, theirs = json.loads(file.read_text())["workloads"]["prefill"]
    assert ours["tpot_ms"] is None
    row = next(line for line in capsys.readouterr().out.splitlines() if "`prefill`" in line)
    assert row.split(" | ")[3] == f"{ours['tokens_per_s'] / theirs['tokens_per_s']:.2f}"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (lambda: [TOKEN, FINISH, usage(1024, 3), DONE], "gave 3 of 8 tokens"),
        (lambda: web.Response(status=400, text="the prompt is too long"), "http_400: the prompt is too long"),
    ],
)
def test_a_server_that_does_less_work_gets_no_figure(servers, answer, cause):
    servers[1].script = lambda number, body: answer()
    with pytest.raises(SystemExit, match=f"{servers[1].url} .*{cause}"):
        compare.main([servers[0].url, servers[1].url, "--workloads", "single"])


def test_each_turn_of_a_session_continues_its_last_and_none_is_run_unless_named():
    warmup, timed = compare.WORKLOADS["sessions"].draw(random.Random(0))
    prompts = [prompt for prompt, _ in warmup + timed]
    assert (len(warmup), len(timed), len(prompts[-1])) == (24, 72, 13_536)
    assert all(later[:-512] == earlier for earlier, later in zip(prompts, prompts[24:], strict=False))
    assert "sessions" not in compare.DEFAULT_WORKLOADS
