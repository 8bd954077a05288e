"""The scaling function, on reports that are written by hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from baton_operator.autoscaler import LoadHistory
from baton_operator.autoscaler.demand import measure
from baton_runtime.load import RouterReport, WorkerLoad
from tests.support.fakes.scaled_service import IDLE_STEP, SLEEPY, Service, as_batch


def test_each_role_grows_for_its_own_kind_of_work_and_says_its_numbers():
    prompts, streams = Service(), Service()
    assert prompts.run(280, prompts=2.4) == (3, 1)
    assert "prefill 2 -> 3" in prompts.changes[-1].message
    assert "uncached tokens/s at 40,000 a worker" in prompts.changes[-1].message
    assert streams.run(280, kv=2.2) == (1, 3)
    assert "decode 1 -> 2" in streams.changes[0].message and "KV 100% full" in streams.changes[0].message


@pytest.mark.parametrize(
    ("role", "tier", "counts"),
    [("prefill", "host", (3, 1)), ("decode", "host", (1, 3)), ("prefill", "store", (1, 1))],
)
def test_loads_add_workers_only_once_the_copies_from_host_memory_are_the_limit(role, tier, counts):
    assert Service().run(280, prompts=0.3, loading=(role, tier, 0.5)) == (1, 1)
    service = Service()
    assert service.run(400, prompts=0.3, loading=(role, tier, 2.4)) == counts
    if counts[0] > 1:
        assert ",000 loaded from host memory" in service.changes[-1].message


def test_the_time_of_loading_leaves_less_of_ttft_for_a_queue():
    load = {"prompts": 3.2, "prompt_seconds": 0.2}
    computing, loading = (Service((4, 1), autoscaling={"ttft": "400ms"}) for _ in range(2))
    computing.run(120, **load)
    loading.run(120, loading=("prefill", "store", 2), **load)
    without, more = (measure(each.spec, each.history)["prefill"].workers for each in (computing, loading))
    assert more > without + 0.1


def test_decode_workers_that_are_short_of_states_grow_like_those_short_of_pages():
    assert Service().run(280, kv=0.1, states=2.2) == Service().run(280, kv=2.2, states=1) == (1, 3)


def test_a_batch_flood_keeps_a_service_up_but_adds_no_worker_and_misses_no_target():
    flood = {"prompts": 9, "kv": 9, "states": 9, "step": 0.3, "batch": 1000, "prompt_seconds": 1}
    targets = {"autoscaling": {"ttft": "500ms"}, "prefill": SLEEPY, "decode": SLEEPY}
    batch, interactive = Service((2, 2), **targets), Service((2, 2), **targets)
    assert (batch.run(400, view=as_batch, **flood), batch.limit) == ((1, 1), None)
    assert batch.reasons == ["ScaledDown"]
    assert interactive.run(60, **flood)[1] == 4 and interactive.limit


def test_interactive_load_beside_a_batch_backlog_gets_the_workers_that_it_would_get_alone():
    mixed = Service((6, 6)).run(700, view=lambda report: as_batch(report, 1 / 3), prompts=2.4, kv=2.1)
    assert mixed == Service((6, 6)).run(700, prompts=1.6, kv=1.4) == (2, 2)


def test_a_step_near_tpot_adds_a_worker_and_a_lax_target_does_not():
    assert Service(autoscaling={"tpot": "20ms"}).run(10, step=0.020) == (1, 2)
    assert Service(autoscaling={"tpot": "1s"}).run(100, step=0.100) == (1, 1)


def test_a_lone_stream_on_each_worker_keeps_none_of_them_however_slow_its_steps():
    assert Service((1, 3)).run(400, batch=1, step=4 * IDLE_STEP) == (1, 1)


def test_a_tighter_ttft_takes_more_workers_for_the_same_prompts():
    lax, tight = (Service((4, 1), autoscaling={"ttft": ttft}) for ttft in ("20s", "300ms"))
    assert lax.run(60, prompts=3.2, prompt_seconds=0.2)[0] == 4
    assert tight.run(60, prompts=3.2, prompt_seconds=0.2)[0] > 4


def test_prefill_on_a_decode_worker_is_prefill_demand():
    assert Service((1, 4)).run(10, prompts=1, local=1.5)[0] == 3


@pytest.mark.parametrize("step_seconds", [1, 6])
def test_an_overloaded_prefill_pool_leaves_no_decode_demand_behind(step_seconds):
    """Meanwhile decode computes what spills over, and the prompts that wait hold its KV."""
    service, stamped = Service(prefill={"maxReplicas": 3}), {}

    def overloaded(report):
        *prefills, decode = report.workers
        if service.now % step_seconds == 0 or not stamped:  # a step is counted when it ends
            stamped.update({w.pod: replace(w, load=replace(w.load, pending_tokens=10**6)) for w in prefills})
        waiting = replace(decode, load=replace(decode.load, running=200))
        return [replace(report, workers=[*stamped.values(), waiting])]

    service.run(1)
    service.stuck = "warming"
    assert service.run(60, prompts=1, local=0.6, kv=1, view=overloaded) == (2, 1)
    service.stuck = None
    assert service.run(60, prompts=1, kv=0.1) == (2, 1)


def test_prompts_that_decode_computes_beside_an_idle_prefill_pool_are_its_own_demand():
    assert Service().run(20, local=0.8, kv=0.6)[1] == 2


def test_a_growing_queue_adds_a_prefill_worker_before_it_is_as_long_as_ttft():
    service = Service((2, 1), autoscaling={"ttft": "2s"})
    service.run(100, prompts=1.5)

    def queueing(report):
        """Each second, each of the two falls behind by 0.1 s, which is 4,000 tokens."""
        *prefills, decode = report.workers
        load = replace(decode.load, running=500, pending_tokens=8000 * round(service.now - 1100))
        return [replace(report, workers=[*prefills, replace(decode, load=load)])]

    assert service.run(14, prompts=2, view=queueing) == (3, 1)


def test_a_rise_that_was_foreseen_and_did_not_come_keeps_no_worker():
    service = Service()
    service.run(130, rate=10, prompts=0.8)
    service.run(110, rate=20, prompts=1.7)
    assert service.reasons == ["ScaledUp"] * 2 and service.counts == (3, 1)
    assert service.run(300, rate=20, prompts=1.7) == (2, 1)


def test_no_worker_goes_that_the_rise_ahead_will_need():
    service = Service((3, 1))
    service.run(200, rate=10, prompts=0.8)
    assert service.run(115, rate=20, prompts=1.55) == (3, 1)
    assert service.changes == []


def test_unified_serving_sizes_decode_for_the_prompts_too():
    assert Service((0, 2), prefill={"replicas": 0}).run(10, local=1.9) >= (0, 3)


def test_a_fixed_role_stays_beside_one_that_scales():
    service = Service((2, 1), prefill={"replicas": 2})
    assert service.run(400, prompts=0.1, kv=1.5) == (2, 2)
    assert service.limit is None


@pytest.mark.parametrize(("target", "load"), [("tpot", {"step": 0.05}), ("ttft", {"prompts": 0.97})])
def test_no_replica_is_added_for_a_target_that_an_idle_worker_misses(target, load):
    service = Service(autoscaling={target: "1ms"})
    assert service.run(100, **load) == (1, 1)
    assert service.limit.reason == "TargetUnreachable" and f"{target}, 1ms" in service.limit.message


def test_refused_requests_count_as_load():
    assert Service().run(20, kv=0.7) == (1, 1)
    assert Service().run(6, kv=0.7, refused=8) == (1, 2)


@pytest.mark.parametrize("state", ["warming", "pending"])
def test_pods_on_their_way_are_not_asked_for_again_and_do_not_block_shrinking(state):
    service = Service()
    service.run(1)
    service.stuck = state
    assert service.run(600, kv=1) == (1, 2)
    assert service.run(400, kv=0.1) == (1, 1)
    assert service.reasons == ["ScaledUp", "ScaledDown"]


def test_it_shrinks_only_after_the_delay_and_a_wavering_load_does_not_flap():
    service = Service((1, 4))
    service.run(400, kv=3)
    assert service.run(299, kv=1) == (1, 4)
    assert service.run(70, kv=1) == (1, 2)
    service.changes.clear()
    for _ in range(8):
        service.run(90, kv=1.8)
        service.run(90, kv=1.5)
    assert service.reasons == ["ScaledUp"]


@pytest.mark.parametrize("delay", ["0s", "5m"])
def test_losing_the_history_shrinks_nothing(delay):
    service = Service((3, 4), autoscaling={"scaleDownDelay": delay})
    for _ in range(3):
        service.history = LoadHistory()
        service.run(120, prompts=2.4, kv=3)
    assert service.changes == []


@pytest.mark.parametrize(
    "missing_data",
    [
        {"view": lambda report: [], "complete": False},
        {"view": lambda report: []},
        {"complete": False},
        {"view": lambda report: [replace(report, workers=report.workers[1:])]},
        {
            "view": lambda report: [
                replace(report, workers=[replace(w, load=WorkerLoad()) for w in report.workers])
            ]
        },
    ],
    ids=["no answer", "no router", "a silent router", "an unheard worker", "workers without step stats"],
)
def test_missing_load_data_holds_the_counts(missing_data):
    service = Service((3, 3), prefill=SLEEPY, decode=SLEEPY)
    assert service.run(700, rate=0, **missing_data) == (3, 3)
    assert service.limit.reason == "LoadUnknown"
    assert service.run(290, rate=0) == (3, 3)
    assert service.run(20, rate=0) == (0, 0)


def test_a_draining_worker_does_not_stand_in_for_one_that_is_not_heard():
    def view(report):
        *others, last = report.workers
        return [replace(report, workers=[*others, replace(last, load=replace(last.load, draining=True))])]

    service = Service((1, 3), autoscaling={"scaleDownDelay": "10s"})
    assert service.run(40, view=view) == (1, 3)
    assert service.limit.reason == "LoadUnknown"


def test_a_worker_counts_once_however_many_routers_see_it_and_however_late():
    service, earlier = Service((3, 3)), []

    def routers(report):
        earlier.append(replace(report, incarnation="slow", requests=0))
        return [earlier[max(0, len(earlier) - 3)], *[report] * (len(earlier) % 5 > 0)]

    assert service.run(700, prompts=2.4, kv=2.2, view=routers) == (3, 3)
    assert service.changes == []


def test_restarts_of_workers_and_routers_are_no_load():
    service = Service((3, 3))
    for restart in range(8):
        service.run(90, prompts=2.4, kv=2.2)
        service.workers["prefill"].pop(0)
        service.workers["decode"].pop(0)
        service.router = RouterReport(f"router-{restart}")
    assert service.changes == []


def test_it_scales_to_zero_when_idle_and_back_in_the_very_call_that_shows_a_held_request():
    service = Service(prefill=SLEEPY, decode=SLEEPY)
    for _ in range(3):
        service.run(1, rate=1)
        assert service.run(250, rate=0) == (1, 1)
    assert service.run(400, rate=0, view=lambda report: [replace(report, in_flight=1)]) == (1, 1)
    assert service.run(305, rate=0) == (0, 0)
    service.history = LoadHistory()
    assert service.run(1, rate=0, held=1, complete=False) == (1, 1)
    assert service.reasons == ["ScaledToZero", "WokeUp"]


def test_a_model_that_loads_for_longer_than_the_delay_is_not_given_up_before_its_timeout():
    service = Service((0, 0), prefill=SLEEPY, decode=SLEEPY, rollout={"startupTimeout": "20m"})
    service.stuck = "warming"
    service.run(1, rate=0, held=1)
    assert service.run(1200, rate=0) == (1, 1)
    assert service.run(310, rate=0) == (0, 0)


def test_decode_that_needs_prefill_never_runs_without_it():
    service = Service(prefill=SLEEPY, engine={"disaggregate": "always"})
    assert service.run(400, rate=0) == (1, 1)
    assert Service(prefill=SLEEPY).run(400, rate=0) == (0, 1)


def test_the_limit_names_max_replicas_until_the_load_falls():
    service = Service(decode={"maxReplicas": 2})
    assert service.run(100, kv=5) == (1, 2)
    assert service.limit.reason == "AtMaxReplicas"
    service.run(100, kv=1)
    assert service.limit is None


@pytest.mark.parametrize("bound", [{"prefill": {"maxReplicas": 2}}, {"autoscaling": {"maxGpus": 3}}])
def test_no_limit_is_named_for_a_need_that_would_add_no_worker(bound):
    service = Service((2, 1), **bound)
    assert service.run(40, prompts=1.92) == (2, 1)
    assert service.limit is None
    service.run(70, prompts=2)
    assert service.limit.reason in ("AtMaxReplicas", "AtMaxGpus")


def test_at_max_gpus_they_move_to_the_role_that_needs_them_more_and_stay_there():
    service = Service((4, 2), autoscaling={"maxGpus": 6})
    service.run(100, prompts=3.2, kv=1)
    assert service.run(200, prompts=1.5, kv=9) == (2, 4)
    assert service.limit.reason == "AtMaxGpus" and "decode needs more" in service.limit.message
    assert set(service.reasons) == {"MovedGpus"}
    service.changes.clear()
    service.run(900, prompts=9, kv=9)
    assert service.changes == []


def test_counts_follow_an_edited_spec_without_load_data():
    service = Service((5, 5), prefill={"replicas": 2}, autoscaling={"maxGpus": 5})
    assert service.run(1, view=lambda report: []) == (2, 3)
    assert service.reasons == ["FittedToSpec"]


ranges = st.tuples(st.integers(0, 3), st.integers(0, 4)).map(
    lambda n: {"minReplicas": n[0], "maxReplicas": sum(n)}
)
loads = st.fixed_dictionaries(
    {
        "prompts": st.floats(0, 6),
        "local": st.floats(0, 0.9),
        "kv": st.floats(0, 6),
        "step": st.floats(0.001, 1),
    }
    | {"rate": st.sampled_from([0, 10]), "refused": st.sampled_from([0, 50]), "complete": st.booleans()}
)


@pytest.mark.slow
@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    ranges,
    ranges,
    st.integers(0, 6),
    st.booleans(),
    st.tuples(*[st.integers(0, 9)] * 2),
    st.lists(loads, min_size=1, max_size=4),
)
def test_the_counts_always_fit_the_ranges_and_the_budget(prefill, decode, spare, always, counts, phases):
    always = always and prefill["maxReplicas"] > 0
    budget = max(prefill["minReplicas"], always) + max(decode["minReplicas"], 1) + spare
    engine = {"disaggregate": "always" if always else "auto"}
    targets = {"maxGpus": budget, "scaleDownDelay": "5s"}
    service = Service(counts, prefill=prefill, decode=decode, engine=engine, autoscaling=targets)
    for phase in phases:
        for _ in range(15):
            prefills, decodes = service.run(1, held=phase["rate"], **phase)
            assert prefills + decodes <= budget
            assert prefill["minReplicas"] <= prefills <= prefill["maxReplicas"]
            assert decode["minReplicas"] <= decodes <= decode["maxReplicas"]
            assert prefills or not (always and decodes)
            assert decodes or not (phase["rate"] and decode["maxReplicas"])
