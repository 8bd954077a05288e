"""A client or a router goes away, or a client stops reading."""

import pytest

from baton_runtime.scheduler.scheduler import STEPS_IN_FLIGHT
from tests.support.processes.deployment import wait_until
from tests.support.processes.fleet import CHUNK, SEEDED

LONG_OUTPUT = 3000
# state: the role and the point at which a request is held in it, and the passes to let through first
HOLDS = {
    "prefilling": ("prefills", "step", 1),
    "transferring": ("decodes", "read", 1),
    "decoding": ("decodes", "step", 10),
}


def assert_work_stops(fleet, state, start, leave):
    """Hold a request in `state` and call `leave`: only the steps that were in flight may still run."""
    (prefill,), (decode,) = fleet.prefills, fleet.decodes
    role, point, skip = HOLDS[state]
    before = {row["role"]: row for row in fleet.settled()}
    ends = [fleet.counter(worker, "end") for worker in (decode, prefill)]
    client, _, failpoint = fleet.catch_one(getattr(fleet, role), point, start, skip)
    leave(client)
    wait_until(lambda: all(end.passes for end in ends), "both workers have ended it", 30)
    failpoint.release()
    after = {row["role"]: row for row in fleet.settled()}
    computed = after["prefill"]["prefill_tokens"] - before["prefill"]["prefill_tokens"]
    generated = after["decode"]["generated_tokens"] - before["decode"]["generated_tokens"]
    assert state != "prefilling" or computed <= (skip + STEPS_IN_FLIGHT) * CHUNK
    assert generated <= (skip + STEPS_IN_FLIGHT if state == "decoding" else 0)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "unstreamed"])
@pytest.mark.parametrize("state", HOLDS)
def test_a_disconnect_stops_the_work_on_both_workers(one_pair, state, stream):
    def start():
        return one_pair.ask_without_reading(one_pair.new_prompt(), LONG_OUTPUT, stream=stream)

    assert_work_stops(one_pair, state, start, lambda client: client.close())


@pytest.mark.slow
@pytest.mark.parametrize("state", HOLDS)
def test_a_routers_death_stops_its_work_on_both_workers(one_pair, state):
    router = one_pair.add_router()
    wait_until(lambda: len(one_pair.http.get(f"http://{router.address}/workers").json()) == 2, "it has both")

    def start():
        return one_pair.ask_without_reading(one_pair.new_prompt(), LONG_OUTPUT, router, stream=True)

    def leave(client):
        router.kill()
        client.close()

    assert_work_stops(one_pair, state, start, leave)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "unstreamed"])
def test_a_request_that_is_left_in_the_queue_is_never_computed(one_pair, stream):
    (prefill,), (decode,) = one_pair.prefills, one_pair.decodes
    failpoint = one_pair.failpoint(decode, "step")
    running = [one_pair.ask(SEEDED, one_pair.new_prompt(20)) for _ in range(2)]
    asked = one_pair.counter(prefill, "Prefill")
    wait_until(lambda: one_pair.requests_on(decode) == 2, "both are there")
    with one_pair.ask_without_reading(one_pair.new_prompt(), LONG_OUTPUT, stream=stream):
        wait_until(lambda: one_pair.requests_on(decode) == 3, "it waits")
    wait_until(lambda: one_pair.requests_on(decode) == 2, "it has left the queue", 30)
    failpoint.release()
    for answer in running:
        answer.assert_undisturbed()
    assert not asked.passes


@pytest.mark.slow
def test_a_client_that_stops_reading_keeps_no_page_and_holds_up_nobody(one_pair):
    before = one_pair.total("generated_tokens", "decode")
    with one_pair.ask_without_reading(one_pair.new_prompt(), 1000, stream=True):
        one_pair.ask().assert_undisturbed()
        assert one_pair.total("generated_tokens", "decode") - before > 1000
