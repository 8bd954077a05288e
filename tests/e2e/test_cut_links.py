"""The way from a decode to a prefill worker is cut and restored, while the router reaches both."""

import asyncio
import json
import re
import signal
import time

import psutil
import pytest

from baton_runtime.kv_transfer.bootstrap import look_up
from tests.support.processes.deployment import SECRET, wait_until
from tests.support.processes.fleet import NOTICE_SECONDS, SEEDED, Fleet
from tests.support.processes.proxy import Proxy


def port_of(address):
    return address.rpartition(":")[2].encode()


def is_calling(worker, wire):
    sockets = psutil.Process(worker.pid).net_connections()
    return any(
        each.status == "ESTABLISHED" and each.raddr.port == int(port_of(wire.address)) for each in sockets
    )


@pytest.fixture(scope="module")
def _wired(tiny_model, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("wired"), tiny_model, disaggregation_bootstrap_timeout=3) as fleet:
        prefill = fleet.add_worker("prefill")
        wait_until(lambda: fleet.workers(), "the prefill worker is up", 120)
        info = asyncio.run(look_up(prefill.address, SECRET, 30))
        targets = {
            "bootstrap": prefill.address,
            "messages": f"127.0.0.1:{info.message_port}",
            "handshakes": info.ranks[0].staging.address,
        }
        sockets = psutil.Process(prefill.pid).net_connections()
        listening = {f"127.0.0.1:{each.laddr.port}" for each in sockets if each.status == "LISTEN"}
        (targets["data"],) = listening - set(targets.values())

        def redirect(reply):
            """Mooncake's handshake names both its ports. Theirs and the proxies' all have five digits."""
            ports = {port_of(targets[name]): port_of(wires[name].address) for name in wires}
            return re.sub(rb"\d+", lambda number: ports.get(number[0], number[0]), reply)

        wires = {name: Proxy(to, redirect if name == "handshakes" else bytes) for name, to in targets.items()}
        detours = {targets[name]: wire.address for name, wire in wires.items()}
        (fleet.trap_folder / "detours.json").write_text(json.dumps(detours))
        fleet.add_worker("decode")  # only now, because its first probe opens the link
        yield fleet, wires
        for wire in wires.values():
            wire.close()


@pytest.fixture
def wired(_wired):
    fleet, wires = _wired
    with fleet.on_loan():
        fleet.assert_hands_off()
        yield fleet, wires
        for wire in wires.values():
            wire.restore()


@pytest.mark.parametrize("cut", [Proxy.reset, Proxy.silence], ids=["rejected", "silent"])
def test_requests_outlast_a_cut_and_the_first_after_it_is_handed_off(wired, cut, record_property):
    fleet, wires = wired
    (prefill,), (decode,) = fleet.prefills, fleet.decodes
    answer, _, trap = fleet.catch_one([decode], "read", lambda: fleet.ask(SEEDED), skip=2)
    logged, cut_at = len(decode.log), time.monotonic()
    for wire in wires.values():
        cut(wire)
    trap.release()
    answer.assert_undisturbed()
    record_property("seconds", answer.silence_after(cut_at))
    assert answer.silence_after(cut_at) < NOTICE_SECONDS

    wait_until(lambda: "lost prefill worker" in decode.log[logged:], "decode has let go", NOTICE_SECONDS)
    wait_until(lambda: not fleet.row(prefill)["running"], "prefill has let go", NOTICE_SECONDS)
    logged = len(decode.log)
    fleet.ask().assert_undisturbed()
    assert f"{prefill.address} failed while bootstrapping" in decode.log[logged:]
    for wire in wires.values():
        wire.restore()
    fleet.assert_hands_off()


@pytest.mark.parametrize(("wire", "state"), [("handshakes", "bootstrapping"), ("data", "transferring")])
def test_a_silent_mooncake_port_is_noticed_though_heartbeats_go_on(wired, wire, state, record_property):
    fleet, wires = wired
    (decode,) = fleet.decodes
    if wire == "handshakes":  # only a link's first read makes one
        wires[wire].silence()
        fleet.assert_hands_off()
        logged = len(decode.log)
        wires["messages"].reset()
        wait_until(lambda: "lost prefill worker" in decode.log[logged:], "the old link has closed")
        wires["messages"].restore()
    logged, asked_at = len(decode.log), time.monotonic()
    wires[wire].silence()
    answer, _, trap = fleet.catch_one([decode], "step", fleet.ask, skip=25)
    wait_until(lambda: answer.arrivals, "the client has the first tokens")
    record_property("seconds", answer.silence_after(asked_at))
    assert answer.silence_after(asked_at) < NOTICE_SECONDS
    assert f"failed while {state}" in decode.log[logged:]
    if wire == "data":
        assert "failed while transferring: Mooncake's tcp read" in decode.log[logged:]
    else:  # Mooncake alone would wait for a minute
        wait_until(lambda: not is_calling(decode, wires[wire]), "it has hung up", NOTICE_SECONDS)

    # What the wire held back arrives now, while the slots are in use again and the pages are live.
    wires[wire].restore()
    other = fleet.ask()
    trap.release()
    answer.assert_undisturbed()
    other.assert_undisturbed()
    fleet.assert_hands_off()


def test_a_way_that_stays_broken_costs_the_decode_worker_no_further_slot(wired):
    fleet, wires = wired
    (decode,) = fleet.decodes
    wires["data"].reset()
    fleet.ask().assert_undisturbed()
    reads = fleet.counter(decode, "read")
    for _ in range(3):
        fleet.ask().assert_undisturbed()
    assert not reads.passes
    wires["data"].restore()
    fleet.assert_hands_off()


def test_a_worker_that_joins_behind_a_cut_is_found_out_before_any_request(wired):
    fleet, wires = wired
    (prefill,), (decode,) = fleet.prefills, fleet.decodes
    wires["data"].reset()
    decode.signal(signal.SIGKILL)
    wait_until(lambda: not decode.alive and len(fleet.workers()) == 1, "the decode worker is gone")
    decode.restart()
    fault = wait_until(lambda: fleet.row(prefill)["handoff_fault"], "the probe has failed", 120)
    assert fleet.row(prefill)["pod"] in fault and "Mooncake's tcp read" in fault
    fleet.ask().assert_undisturbed()
    wires["data"].restore()
    wait_until(lambda: fleet.row(decode)["handoff"] == "works", "a later probe has worked", 120)
    fleet.assert_hands_off()


def test_a_message_port_that_cannot_be_reached_is_named_and_not_taken_for_a_death(wired):
    fleet, wires = wired
    (decode,) = fleet.decodes
    logged = len(decode.log)
    wires["messages"].reset()
    wait_until(lambda: "lost prefill worker" in decode.log[logged:], "the old link has closed")
    fleet.ask().assert_undisturbed()
    assert "failed while bootstrapping: its message port" in decode.log[logged:]
    wires["messages"].restore()
    fleet.assert_hands_off()
