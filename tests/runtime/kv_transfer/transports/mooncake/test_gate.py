"""Who can reach real Mooncake's ports. Any loopback address but the first gets a gate, as a pod's does."""

import gc
import ipaddress
import socket
import subprocess
import sys
from ctypes import addressof
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace

from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.mooncake import binding, gate, relay
from baton_runtime.kv_transfer.transports.mooncake.transport import MooncakeTransport
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.addresses import split_address
from tests.support.paths import ROOT
from tests.support.processes.deployment import SECRET, require_mooncake, wait_until

SIZE = 3 << 20
# The address that peers use, and the one to listen on.
GATED = [("127.0.0.2", "127.0.0.2"), ("127.0.0.1", "0.0.0.0"), ("::1", "::")]


@pytest.fixture(autouse=True)
def mooncake():
    require_mooncake()
    yield
    gc.collect()  # a failed read's traceback holds its reader


def transport(host="127.0.0.2", listen_host=None, secret=SECRET):
    return MooncakeTransport(host, listen_host or host, secret, torch.device("cpu"), "tcp")


def serve(*hosts):
    served = SimpleNamespace(transport=transport(*hosts))
    served.memory, served.endpoint = served.transport.expose(SIZE)
    served.memory.random_()
    return served


def listeners():
    return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def call(address, source=None):
    return socket.create_connection(split_address(address), 30, source and (source, 0))


def assert_reads_all(read, served):
    read(0, into := torch.zeros(SIZE, dtype=torch.uint8))
    assert torch.equal(into, served.memory)


def check_hosts(host, listen_host):
    before, served = listeners(), serve(host, listen_host)
    endpoint, reader = served.endpoint, transport(host, listen_host)
    assert bool(endpoint.gate_port) == ((host, listen_host) in GATED)
    if endpoint.gate_port:
        with pytest.raises(TransferError, match="tcp read from"):
            reader.open(replace(endpoint, gate_port=0))
    assert_reads_all(read := reader.open(endpoint), served)
    addresses = [ipaddress.ip_address(each.ip) for each in listeners() - before]
    assert len(addresses) >= 4 and read
    assert {str(getattr(each, "ipv4_mapped", None) or each) for each in addresses} == {
        gate.loopback_for(host)
    }


@pytest.mark.parametrize("hosts", [("127.0.0.1", "127.0.0.1"), *GATED[:2]], ids=str)
def test_engines_listen_on_loopback_and_only_a_pass_leads_there_from_outside(hosts):
    check_hosts(*hosts)


@pytest.mark.slow
def test_the_same_holds_over_ipv6():
    """In a process of its own, since Mooncake reads its address family once."""
    code = "check_hosts('::1', '::1'); check_hosts('::1', '::'); os._exit(0)"
    command = [
        sys.executable,
        "-c",
        f"import os; from {__name__} import check_hosts; {code}",
    ]
    subprocess.run(command, cwd=ROOT, check=True)


def test_a_pass_admits_only_its_own_host_to_either_port():
    before, served = set(psutil.Process().children()), serve()
    (process,) = set(psutil.Process().children()) - before
    ports = {each.laddr.port for each in process.net_connections()} - {served.endpoint.gate_port}
    read = transport().open(served.endpoint)
    assert len(ports) == 2
    for port in ports:
        with call(f"127.0.0.2:{port}", "127.0.0.3") as stranger:
            assert stranger.recv(1) == b""
    assert_reads_all(read, served)


def test_another_secret_gets_no_pass():
    served = serve()
    with pytest.raises(TransferError, match="refused this worker's service secret"):
        transport(secret="another").open(served.endpoint)


@pytest.mark.slow
@pytest.mark.parametrize("answer", [b"\n", b"\xff\xfe x\n", b"x" * 1000], ids=["empty", "binary", "endless"])
def test_a_malformed_answer_is_turned_away_and_the_gate_goes_on(answer):
    door = gate.PortGate("127.0.0.2", "127.0.0.2", SECRET)
    with call(address := f"127.0.0.2:{door.port}") as caller, caller.makefile("rb") as replies:
        assert len(replies.read(relay.NONCE_BYTES)) == relay.NONCE_BYTES
        caller.sendall(answer)
        assert replies.read() == b""
    assert gate.take_pass(address, SECRET)


def test_access_ends_with_a_hosts_last_reader_even_on_connections_that_are_open():
    served, reader = serve(), transport()
    first, last = reader.open(served.endpoint), reader.open(served.endpoint)
    without_pass = reader.open(replace(served.endpoint, gate_port=0))
    del first
    assert_reads_all(last, served)
    assert_reads_all(without_pass, served)
    del last

    def is_cut():
        try:
            without_pass(0, torch.zeros(1, dtype=torch.uint8))
        except TransferError:
            return True

    wait_until(is_cut, "its connection is cut")
    with call(served.endpoint.address) as latecomer:
        assert latecomer.recv(1) == b""


@pytest.mark.slow
def test_a_pass_that_falls_silent_ends(monkeypatch):
    monkeypatch.setattr(gate, "SILENCE_SECONDS", 0.3)
    monkeypatch.setattr(relay, "BEAT_SECONDS", 600)
    served = serve()
    held = gate.take_pass(f"127.0.0.2:{served.endpoint.gate_port}", SECRET)
    with call(served.endpoint.address) as caller:
        assert caller.recv(1) == b"" and held  # Mooncake itself would wait for longer than `call` does


@pytest.mark.slow
def test_the_relay_outlasts_a_sigterm_to_all_of_a_workers_processes():
    """In a process of its own, which would end with its relay."""
    code = (
        "import psutil; from baton_runtime.kv_transfer.transports.mooncake import gate; "
        "door = gate.PortGate('127.0.0.2', '127.0.0.2', 's'); "
        "psutil.Process().children()[0].terminate(); "
        "gate.take_pass(f'127.0.0.2:{door.port}', 's')"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_relay_goes_with_its_gate():
    before, door = set(psutil.Process().children()), gate.PortGate("127.0.0.2", "127.0.0.2", SECRET)
    (process,) = set(psutil.Process().children()) - before
    del door
    wait_until(lambda: not process.is_running(), "it has exited")


@pytest.mark.slow
@pytest.mark.parametrize("missed", ["libasio", "/mooncake"], ids=["the data port", "both ports"])
def test_a_build_of_mooncake_that_cannot_be_confined_is_refused(monkeypatch, missed):
    find, maps = binding._find_entries, psutil.Process().memory_maps(grouped=False)
    spans = [range(*(int(end, 16) for end in each.addr.split("-"))) for each in maps if missed in each.path]

    def find_others(function):
        return [entry for entry in find(function) if not any(addressof(entry) in span for span in spans)]

    monkeypatch.setattr(binding, "_find_entries", find_others)
    before = listeners()
    with pytest.raises(ConfigurationError, match=r"listens on all interfaces.*--transfer-backend local"):
        serve("127.0.0.1")
    assert listeners() <= before
