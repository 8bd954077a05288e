"""The network between a decode and a prefill worker is cut and restored, while the router reaches both."""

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

pytestmark = pytest.mark.slow


def port_of(address):
    return address.rpartition(":")[2].encode()


def is_calling(worker, proxy):
    sockets = psutil.Process(worker.pid).net_connections()
    return any(
        each.status == "ESTABLISHED" and each.raddr.port == int(port_of(proxy.address)) for each in sockets
    )


@pytest.fixture(scope="module")
def _proxied(tiny_model, tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("proxied"), tiny_model, disaggregation_bootstrap_timeout=3) as fleet:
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
            ports = {port_of(targets[name]): port_of(proxies[name].address) for name in proxies}
            return re.sub(rb"\d+", lambda number: ports.get(number[0], number[0]), reply)

        proxies = {
            name: Proxy(to, redirect if name == "handshakes" else bytes) for name, to in targets.items()
        }
        detours = {targets[name]: proxy.address for name, proxy in proxies.items()}
        (fleet.failpoint_folder / "detours.json").write_text(json.dumps(detours))
        fleet.add_worker("decode")  # only now, because its first probe opens the connection
        yield fleet, proxies
        for proxy in proxies.values():
            proxy.close()


@pytest.fixture
def proxied(_proxied):
    fleet, proxies = _proxied
    with fleet.for_one_test():
        fleet.assert_hands_off()
        yield fleet, proxies
        for proxy in proxies.values():
            proxy.restore()


@pytest.mark.parametrize("cut", [Proxy.reset, Proxy.silence], ids=["rejected", "silent"])
def test_requests_outlast_a_cut_and_the_first_after_it_is_handed_off(proxied, cut, record_property):
    fleet, proxies = proxied
    (prefill,), (decode,) = fleet.prefills, fleet.decodes
    answer, _, failpoint = fleet.catch_one([decode], "read", lambda: fleet.ask(SEEDED), skip=2)
    logged, cut_at = len(decode.log), time.monotonic()
    for proxy in proxies.values():
        cut(proxy)
    failpoint.release()
    answer.assert_undisturbed()
    record_property("seconds", answer.silence_after(cut_at))
    assert answer.silence_after(cut_at) < NOTICE_SECONDS

    wait_until(lambda: "lost prefill worker" in decode.log[logged:], "decode has let go", NOTICE_SECONDS)
    wait_until(lambda: not fleet.row(prefill)["running"], "prefill has let go", NOTICE_SECONDS)
    logged = len(decode.log)
    fleet.ask().assert_undisturbed()
    assert f"{prefill.address} failed while bootstrapping" in decode.log[logged:]
    for proxy in proxies.values():
        proxy.restore()
    fleet.assert_hands_off()


@pytest.mark.parametrize(("proxy", "state"), [("handshakes", "bootstrapping"), ("data", "transferring")])
def test_a_silent_mooncake_port_is_noticed_though_heartbeats_go_on(proxied, proxy, state, record_property):
    fleet, proxies = proxied
    (decode,) = fleet.decodes
    if proxy == "handshakes":  # only a connection's first read makes one
        proxies[proxy].silence()
        fleet.assert_hands_off()
        logged = len(decode.log)
        proxies["messages"].reset()
        wait_until(lambda: "lost prefill worker" in decode.log[logged:], "the old connection has closed")
        proxies["messages"].restore()
    logged, asked_at = len(decode.log), time.monotonic()
    proxies[proxy].silence()
    answer, _, failpoint = fleet.catch_one([decode], "step", fleet.ask, skip=25)
    wait_until(lambda: answer.arrivals, "the client has the first tokens")
    record_property("seconds", answer.silence_after(asked_at))
    assert answer.silence_after(asked_at) < NOTICE_SECONDS
    assert f"failed while {state}" in decode.log[logged:]
    if proxy == "data":
        assert "failed while transferring: Mooncake's tcp read" in decode.log[logged:]
    else:  # Mooncake alone would wait for a minute
        wait_until(lambda: not is_calling(decode, proxies[proxy]), "it has hung up", NOTICE_SECONDS)

    # What the proxy held back arrives now, while the slots are in use again and the pages are live.
    proxies[proxy].restore()
    other = fleet.ask()
    failpoint.release()
    answer.assert_undisturbed()
    other.assert_undisturbed()
    fleet.assert_hands_off()


def test_a_network_that_stays_broken_costs_the_decode_worker_no_further_slot(proxied):
    fleet, proxies = proxied
    (decode,) = fleet.decodes
    proxies["data"].reset()
    fleet.ask().assert_undisturbed()
    reads = fleet.counter(decode, "read")
    for _ in range(3):
        fleet.ask().assert_undisturbed()
    assert not reads.passes
    proxies["data"].restore()
    fleet.assert_hands_off()


def test_a_worker_that_joins_behind_a_cut_is_found_out_before_any_request(proxied):
    fleet, proxies = proxied
    (prefill,), (decode,) = fleet.prefills, fleet.decodes
    proxies["data"].reset()
    decode.signal(signal.SIGKILL)
    wait_until(lambda: not decode.alive and len(fleet.workers()) == 1, "the decode worker is gone")
    decode.restart()
    fault = wait_until(lambda: fleet.row(prefill)["handoff_fault"], "the probe has failed", 120)
    assert fleet.row(prefill)["pod"] in fault and "Mooncake's tcp read" in fault
    fleet.ask().assert_undisturbed()
    proxies["data"].restore()
    wait_until(lambda: fleet.row(decode)["handoff"] == "works", "a later probe has worked", 120)
    fleet.assert_hands_off()


def test_a_message_port_that_cannot_be_reached_is_named_and_not_taken_for_a_death(proxied):
    fleet, proxies = proxied
    (decode,) = fleet.decodes
    logged = len(decode.log)
    proxies["messages"].reset()
    wait_until(lambda: "lost prefill worker" in decode.log[logged:], "the old connection has closed")
    fleet.ask().assert_undisturbed()
    assert "failed while bootstrapping: its message port" in decode.log[logged:]
    proxies["messages"].restore()
    fleet.assert_hands_off()
