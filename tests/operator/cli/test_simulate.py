"""`baton simulate`: its model, its baselines and its command."""

import json
import re
from itertools import pairwise

import pytest

from baton_operator.api.resource import parse_section
from baton_operator.api.spec import Spec
from baton_operator.autoscaler import RoleState
from baton_operator.cli.documents import read_resources
from baton_operator.cli.main import main
from baton_operator.cli.simulate import accuracy, caches, costs, loads, replay
from baton_operator.cli.simulate.policies import BatonPolicy, HpaPolicy, HpaTargets, static
from baton_operator.cli.simulate.replay import Scenario
from baton_operator.cli.simulate.tuning import largest_layout, tune_static
from baton_runtime.kv_transfer import prefill_connector
from baton_runtime.kv_transfer.tiers import budget
from baton_runtime.load import RouterReport, WorkerLoad, WorkerReport
from baton_runtime.router.workers import cache_index, placement
from baton_runtime.tools.bench.traces import TraceRequest
from tests.support.paths import ROOT

EXAMPLE = str(ROOT / "examples/autoscaling.yaml")
COSTS = costs.fit()
RANGE = {"maxReplicas": 6}


def scenario(requests, **spec):
    spec = parse_section(Spec, {"model": "a/b", "prefill": RANGE, "decode": RANGE} | spec)
    return Scenario(spec, requests, COSTS, 60)


def counts(prefill, decode):
    return {"prefill": prefill, "decode": decode}


@pytest.mark.slow
def test_the_model_is_near_the_measured_steps_and_predicts_the_measured_workloads():
    assert max(map(abs, costs.errors(COSTS))) < 0.06
    assert max(map(abs, accuracy.throughput_errors(COSTS).values())) < 0.07


def test_its_data_are_the_published_figures():
    page = (ROOT / "docs/reference/performance.md").read_text()
    steps = re.findall(r"^\| (?:Decode|Prefill), \d+ \S [^|]+\| ([\d.]+) \|", page, re.MULTILINE)
    assert [1000 * seconds for _, seconds in costs.MEASURED_STEPS] == pytest.approx(
        list(map(float, steps[:8]))
    )
    for name, workload in accuracy.MEASURED_WORKLOADS.items():
        assert f"`{name}` | {workload.tokens_per_second:,} |" in page


def test_it_routes_requests_with_the_runtimes_constants():
    for name in ("PENDING_TOKEN_COST", "REQUEST_COST", "OVERLOADED_SECONDS"):
        assert getattr(replay, name) == getattr(placement, name)
    assert replay.MIN_HANDOFF_TOKENS == prefill_connector.MIN_HANDOFF_TOKENS
    assert (cache_index.HOST_COST.least, cache_index.STORE_COST.least) == (
        replay.LEAST_HOST_COST,
        replay.LEAST_STORE_COST,
    )
    for name in ("LIMIT_SHARE", "MAX_UNLIMITED_BYTES"):
        assert getattr(caches, name) == getattr(budget, name)


@pytest.mark.parametrize(
    ("ttft", "tpot", "late", "slow"), [("260ms", "5ms", 0, 0), ("220ms", "5ms", 1, 0), ("260ms", "4ms", 0, 1)]
)
def test_a_lone_request_takes_about_what_was_measured(ttft, tpot, late, slow):
    alone = scenario([TraceRequest(0, 8192, 100)], autoscaling={"ttft": ttft, "tpot": tpot})
    outcome = replay.replay(alone, static, counts(1, 1))
    assert (outcome.late_first, outcome.slow) == (late, slow)


def test_a_cached_prefix_is_not_computed_again():
    twice = [TraceRequest(at, 51_200, 2, tuple(range(100))) for at in (0, 10)]
    outcome = replay.replay(scenario(twice, autoscaling={"ttft": "500ms"}), static, counts(2, 1))
    assert outcome.missed_at == [0]


def long_prompt(at, number):
    return TraceRequest(at, 51_201, 2, tuple(range(100 * number, 100 * number + 100)))


@pytest.mark.parametrize(
    ("engine", "spec", "cached"),
    [
        ({"hostCacheSize": 0}, {}, (0, 0, 0)),
        ({}, {}, (0, 51_200, 0)),
        ({}, {"decode": {"resources": {"limits": {"memory": "4Gi"}}}}, (0, 8192, 0)),
        ({"hostCacheSize": "1Gi"}, {"kvStore": {"size": "100Gi"}}, (0, 4096, 47_104)),
    ],
)
def test_an_evicted_prefix_comes_from_the_tier_that_has_room_for_it(engine, spec, cached):
    requests = [long_prompt(10 * turn, number) for turn, number in enumerate([0, 1, 0])]
    run = scenario(requests, engine={"maxTotalTokens": 102_500} | engine, autoscaling={"ttft": "1s"}, **spec)
    outcome = replay.replay(run, static, counts(0, 1))
    assert outcome.cached == cached
    assert (20 not in outcome.missed_at) == (cached[1] == 51_200)  # only host memory is that fast


def test_the_store_outlives_a_worker():
    sleepy = {"minReplicas": 0, "maxReplicas": 1}
    run = scenario(
        [long_prompt(0, 0), long_prompt(1000, 0)], prefill=sleepy, decode=sleepy, kvStore={"size": "10Gi"}
    )
    assert replay.replay(run, BatonPolicy(run.spec), counts(1, 1)).cached == (0, 0, 51_200)


def test_a_full_queue_refuses_and_that_is_a_miss():
    engine = {"maxRunningRequests": 2, "maxQueuedRequests": 3}
    outcome = replay.replay(scenario([TraceRequest(0, 10, 10)] * 8, engine=engine), static, counts(1, 1))
    assert (outcome.refused, outcome.attainment) == (3, 5 / 8)


def test_a_draining_pod_is_paid_for_and_keeps_its_gpu_from_the_next():
    requests = [TraceRequest(0, 10, 10_000), TraceRequest(0, 10, 10_000), TraceRequest(200, 10, 2)]
    run = scenario(requests, autoscaling={"maxGpus": 2})
    outcome = replay.replay(run, lambda now, *_: counts(1, 1) if now else counts(0, 2), counts(0, 2))
    (_, *before), (moved_at, *after) = outcome.pods
    assert (before, after) == ([0, 2], [1, 1])
    assert moved_at == pytest.approx(10_000 * COSTS.step(1, 5000, 0), abs=2)
    assert outcome.gpu_seconds == pytest.approx(2 * 200, abs=1)


@pytest.mark.parametrize(("ttft", "attainment"), [("59s", 0.5), ("61s", 1)])
def test_a_request_at_zero_waits_for_a_pod_to_start(ttft, attainment):
    sleepy = {"minReplicas": 0, "maxReplicas": 1}
    requests = [TraceRequest(0, 10, 2), TraceRequest(1000, 10, 2)]
    run = scenario(requests, prefill=sleepy, decode=sleepy, autoscaling={"ttft": ttft})
    outcome = replay.replay(run, BatonPolicy(run.spec), counts(1, 1))
    assert outcome.attainment == attainment
    assert outcome.gpu_seconds == pytest.approx(2 * 300, abs=10)


@pytest.mark.slow
def test_the_static_layout_is_the_smallest_that_attains_the_goal():
    requests = [request for request in loads.generate("steps", 2, 0) if request.at < 40]
    run = scenario(requests, autoscaling={"ttft": "1s", "tpot": "15ms"})
    allowed = len(requests) / 100
    found = tune_static(run, allowed, largest_layout(run).setting)[0].setting
    every = [counts(prefill, decode) for prefill in range(1, 7) for decode in range(1, 7)]
    enough = [c for c in every if len(replay.replay(run, static, c).missed_at) <= allowed]
    assert found in enough and sum(found.values()) == min(sum(c.values()) for c in enough) > 2


def test_the_hpa_has_the_tolerance_the_rate_limit_and_the_window_of_kubernetes():
    hpa = HpaPolicy(scenario([], decode={"maxReplicas": 99}).spec, HpaTargets("requests", 1, 10))
    desired, now = 1, 0

    def after(seconds, requests):
        nonlocal desired, now
        report = RouterReport(
            "", workers=[WorkerReport("", "", "decode", "", True, 1, 1, 1, WorkerLoad(running=requests))]
        )
        for _ in range(seconds):
            desired = hpa(now, {"prefill": RoleState(1, 1), "decode": RoleState(desired, 1)}, lambda: report)[
                "decode"
            ]
            now += 1
        return desired

    assert [after(16, 200), after(15, 200), after(15, 200), after(60, 218)] == [5, 10, 20, 20]
    assert [after(285, 30), after(30, 30)] == [20, 3]


def test_multiplied_tenants_keep_their_own_prefixes():
    trace = [TraceRequest(at, 512, 1, (7,)) for at in range(1000)]
    heavier = loads.multiply(trace, 2.5, seed=0)
    assert len(heavier) == pytest.approx(2500, abs=50) and heavier == sorted(heavier)
    assert len({request.blocks for request in heavier}) == 3
    assert loads.multiply(trace, 1, seed=5) == trace


@pytest.mark.slow
def test_on_the_ramp_it_attains_99_percent_with_30_percent_fewer_gpu_hours_than_eight_gpus():
    [resource] = read_resources(EXAMPLE)
    ramp = Scenario(resource.spec, loads.generate("ramp", 1, 0), COSTS, 60)
    outcome = replay.replay(ramp, BatonPolicy(ramp.spec), counts(2, 1))
    for role in (1, 2):  # no worker goes within the delay after one came
        moves = [(b[0], b[role] - a[role]) for a, b in pairwise(outcome.pods) if a[role] != b[role]]
        assert all(later - at >= 300 for (at, up), (later, down) in pairwise(moves) if up > 0 > down)
    assert outcome.attainment >= 0.99 and outcome.gpu_seconds <= 0.7 * 8 * ramp.seconds
    peak = ramp._replace(requests=[r._replace(at=r.at - 1500) for r in ramp.requests if 1500 < r.at < 1800])
    for prefill in range(1, 7):  # so no seven would do
        allowed = len(ramp.requests) / 100
        assert len(replay.replay(peak, static, counts(prefill, 7 - prefill), allowed).missed_at) > allowed


def test_each_seed_has_its_own_spikes_a_few_minutes_apart_for_an_hour():
    shapes = [loads.SHAPES["spikes"](seed) for seed in range(20)]
    assert len(set(map(tuple, shapes))) == 20
    for shape in shapes:
        starts = [at for (at, before), (_, after) in pairwise(shape) if after > before]
        assert shape[-1][0] == 60 and all(1.5 < later - at < 7.5 for at, later in pairwise(starts))


@pytest.mark.slow
def test_it_misses_only_the_first_of_the_bursts_and_keeps_nothing_back_for_a_step():
    [resource] = read_resources(EXAMPLE)

    def run(name):
        load = Scenario(resource.spec, loads.generate(name, 1, 3), COSTS, 60)
        return replay.replay(load, BatonPolicy(load.spec), counts(2, 2))

    bursts = run("bursts")
    assert bursts.attainment >= 0.9 and sum(at > 15 * 60 for at in bursts.missed_at) < bursts.requests / 200
    assert [sum(pods) for at, *pods in run("steps").pods if at < 34 * 60][-1] <= 10


@pytest.mark.slow
def test_the_command_prints_the_same_figures_as_text_and_json_and_draws_them(tmp_path, capsys):
    trace = tmp_path / "trace.csv"
    rows = (f"2024-01-01 00:00:{second:02},6000,50" for second in range(30))
    trace.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    command = ["simulate", EXAMPLE, f"--trace={trace}", "--scale=8", "--ttft=800ms"]
    assert main([*command, "--json", f"--plot={tmp_path / 'a.png'}"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["simulated"], summary["requests"], summary["targets"]["ttft_s"]) == (True, 240, 0.8)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert main(command) == 0
    text = capsys.readouterr().out
    assert text.startswith("Simulated")
    for name, title in {"baton": "Baton", "static": "Static", "hpa": "HPA-style"}.items():
        row = summary["policies"][name]
        assert re.search(rf"{title} +{row['attainment']:.2%} +{row['gpu_hours']:.2f} ", text)


@pytest.mark.slow
def test_a_saving_is_told_with_what_it_costs_and_a_baseline_that_misses_the_goal_says_so(tmp_path, capsys):
    """A jump that only a static layout is ready for."""
    trace = tmp_path / "trace.csv"
    rows = ["2024-01-01 00:00:00,10,2", *["2024-01-01 00:05:10,16000,2"] * 5]
    trace.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *rows]))
    assert main(["simulate", EXAMPLE, f"--trace={trace}"]) == 0
    text = capsys.readouterr().out
    assert re.search(r"Static is .*% fewer GPU-hours, and attains [1-9][\d.]+ points less", text)
    assert "No HPA-style setting that was tried attains that much" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trace=rmap"], "the built-in loads are ramp, steps, bursts, spikes"),
        ([f"--trace={EXAMPLE}"], "a trace is CSV"),
        (["--trace=ramp", "--scale=1000"], "lower --scale"),
        (["--trace=ramp", "--ttft=fast"], "ttft"),
        (["--trace=ramp", "--plot=absent/a.png"], "a folder that exists"),
        (["--trace=ramp", "--plot=a.yaml"], "must end in .png"),
    ],
)
def test_a_mistake_is_one_line_of_error(arguments, message, capsys):
    assert main(["simulate", EXAMPLE, *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
