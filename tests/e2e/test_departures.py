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
    client, _, trap = fleet.catch_one(getattr(fleet, role), point, start, skip)
    leave(client)
    wait_until(lambda: all(end.passes for end in ends), "both legs have ended", 30)
    trap.release()
    after = {row["role"]: row for row in fleet.settled()}
    computed = after["prefill"]["prefill_tokens"] - before["prefill"]["prefill_tokens"]
    generated = after["decode"]["generated_tokens"] - before["decode"]["generated_tokens"]
    assert state != "prefilling" or computed <= (skip + STEPS_IN_FLIGHT) * CHUNK
    assert generated <= (skip + STEPS_IN_FLIGHT if state == "decoding" else 0)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
@pytest.mark.parametrize("state", HOLDS)
def test_a_disconnect_stops_the_work_on_both_legs(couple, state, stream):
    def start():
        return couple.ask_without_reading(couple.new_prompt(), LONG_OUTPUT, stream=stream)

    assert_work_stops(couple, state, start, lambda client: client.close())


@pytest.mark.parametrize("state", HOLDS)
def test_a_routers_death_stops_its_work_on_both_legs(couple, state):
    router = couple.add_router()
    wait_until(lambda: len(couple.http.get(f"http://{router.address}/workers").json()) == 2, "it has both")

    def start():
        return couple.ask_without_reading(couple.new_prompt(), LONG_OUTPUT, router, stream=True)

    def leave(client):
        router.kill()
        client.close()

    assert_work_stops(couple, state, start, leave)


@pytest.mark.parametrize("stream", [True, False], ids=["streamed", "plain"])
def test_a_request_that_is_left_in_the_queue_is_never_computed(couple, stream):
    (prefill,), (decode,) = couple.prefills, couple.decodes
    trap = couple.trap(decode, "step")
    running = [couple.ask(SEEDED, couple.new_prompt(20)) for _ in range(2)]
    asked = couple.counter(prefill, "Prefill")
    wait_until(lambda: couple.requests_on(decode) == 2, "both are there")
    with couple.ask_without_reading(couple.new_prompt(), LONG_OUTPUT, stream=stream):
        wait_until(lambda: couple.requests_on(decode) == 3, "it waits")
    wait_until(lambda: couple.requests_on(decode) == 2, "it has left the queue", 30)
    trap.release()
    for answer in running:
        answer.assert_undisturbed()
    assert not asked.passes


def test_a_client_that_stops_reading_keeps_no_page_and_holds_up_nobody(couple):
    before = couple.total("generated_tokens", "decode")
    with couple.ask_without_reading(couple.new_prompt(), 1000, stream=True):
        couple.ask().assert_undisturbed()
        assert couple.total("generated_tokens", "decode") - before > 1000
