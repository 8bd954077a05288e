"""Real Mooncake over TCP, with the peer in this process."""

import gc
import itertools
import select
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from baton_runtime.descriptors import connections, open_sockets
from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.mooncake import peer_engines, transport
from baton_runtime.kv_transfer.transports.mooncake.engines import import_engine
from baton_runtime.kv_transfer.transports.mooncake.peer_engines import tend
from baton_runtime.kv_transfer.transports.mooncake.transport import MooncakeTransport
from baton_runtime.protocol.addresses import split_address
from tests.support.processes.deployment import SECRET, require_mooncake, wait_until


def listening_ports():
    return {each.laddr.port for each in psutil.Process().net_connections() if each.status == "LISTEN"}


class Peer:
    def __init__(self):
        before = listening_ports()
        self._transport = MooncakeTransport("127.0.0.1", "127.0.0.1", SECRET, torch.device("cpu"), "tcp")
        self._memory, self._endpoint = self._transport.expose(256)
        self._memory.copy_(torch.arange(256))
        (self._data_port,) = listening_ports() - before - {split_address(self._endpoint.address)[1]}

    def open(self):
        return self._transport.open(self._endpoint)

    def each_connection(self, act=socket.socket.getsockname):
        """What `act` gives for each of the readers' connections to the data port."""
        return {act(each) for each, (_, port) in connections() if port == self._data_port}


@pytest.fixture
def peer():
    require_mooncake()
    yield Peer()
    gc.collect()  # a failed read's traceback holds its reader
    wait_until(
        lambda: all(each.name != "peer engine" for each in threading.enumerate()), "the engines have gone"
    )


def read_some(read):
    read(7, into := torch.zeros(3, dtype=torch.uint8))
    return into.tolist()


@pytest.mark.slow
def test_reads_share_their_connection_because_mooncake_can_hang_on_a_new_one(peer):
    read = peer.open()
    (first,) = peer.each_connection()
    assert [read_some(read) for _ in range(20)] == [[7, 8, 9]] * 20
    assert first in peer.each_connection()


def test_the_sockets_of_a_reader_go_with_it(peer):
    before, read = listening_ports(), peer.open()
    assert peer.each_connection()
    del read
    wait_until(lambda: not peer.each_connection() and listening_ports() <= before, "they are closed")


def test_an_engine_is_not_left_waiting_for_clients_when_it_is_destroyed(peer, monkeypatch):
    """Its destructor would wait as long, and hold the GIL."""

    def seconds_for_a_client():
        for each in open_sockets():
            with suppress(OSError):
                if each.getsockname()[1:2] == (port,) and each.getsockopt(
                    socket.SOL_SOCKET, socket.SO_ACCEPTCONN
                ):
                    whole, micro = struct.unpack(
                        "ll", each.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16)
                    )
                    return whole + micro / 1e6

    ports, waits = [], []
    monkeypatch.setattr(
        transport, "tend", lambda *given: (ports.append(given[0].get_rpc_port()), tend(*given))
    )
    read, (port,) = peer.open(), ports
    wait_until(lambda: seconds_for_a_client() == peer_engines.ACCEPT_SECONDS, "it listens")
    with socket.create_connection(("127.0.0.1", port)) as scanner:
        wait_until(lambda: scanner.getsockname() in {far for _, far in connections()}, "it is accepted")
        (ends := select.poll()).register(scanner, select.POLLIN)

        def sleep(_):
            waits.append((seconds_for_a_client(), ends.poll(2000)))

        monkeypatch.setattr(peer_engines, "time", SimpleNamespace(sleep=sleep))
        del read
        ((seconds, hung_up),) = wait_until(lambda: waits, "it is about to be destroyed")
    assert seconds <= 0.01 and hung_up


@pytest.mark.slow
def test_an_engine_can_be_destroyed_where_accept_has_no_time_limit():
    """As under gVisor. In a process of its own, since a destructor that hangs holds the GIL."""
    require_mooncake()
    code = """if True:
        import socket, struct, time
        from baton_runtime.descriptors import open_sockets
        from baton_runtime.kv_transfer.transports.mooncake import peer_engines
        from baton_runtime.kv_transfer.transports.mooncake.engines import MooncakeEngines
        engine = MooncakeEngines("127.0.0.1", "127.0.0.1", "").start_tcp_reader()
        for each in open_sockets():
            each.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 0))
        time.sleep(1.1 * peer_engines.ACCEPT_SECONDS)
        peer_engines.free_listener(engine.get_rpc_port())
        del engine
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("losses", [2, 3])
def test_a_port_that_another_rank_takes_first_costs_at_most_the_link(peer, monkeypatch, losses):
    initialize, tries = import_engine().initialize, itertools.count()

    def racing(*arguments):
        if next(tries) < losses:
            raise RuntimeError("bind: Address already in use")
        return initialize(*arguments)

    monkeypatch.setattr(import_engine(), "initialize", racing)
    if losses < 3:
        assert read_some(peer.open()) == [7, 8, 9]
    else:
        with pytest.raises(TransferError, match=r"did not start over tcp.*already in use"):
            peer.open()


def test_a_connection_that_was_cut_while_idle_does_not_fail_the_next_reader(peer):
    earlier = peer.open()
    peer.each_connection(lambda each: each.shutdown(socket.SHUT_RDWR))
    assert read_some(peer.open()) == [7, 8, 9]
    with pytest.raises(TransferError, match="tcp read from"):
        read_some(earlier)


def test_an_idle_connection_is_kept_alive(peer, monkeypatch):
    def probes_after(connection):
        probes = connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        return probes and connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)

    monkeypatch.setattr(peer_engines, "KEEPALIVE_SECONDS", 1)
    read = peer.open()
    wait_until(lambda: peer.each_connection(probes_after) == {1}, "it sends probes")
    assert read_some(read) == [7, 8, 9]


@pytest.mark.slow
def test_a_peer_is_read_two_at_a_time_and_those_behind_a_failure_do_not_try(peer, monkeypatch):
    read, entered, thaw = peer.open(), [], threading.Event()

    def frozen(*arguments):
        entered.append(arguments)
        thaw.wait(60)
        return -1

    monkeypatch.setattr("mooncake.engine.TransferEngine.transfer_sync_read", frozen)
    with ThreadPoolExecutor(4) as threads:
        reads = [threads.submit(read_some, read) for _ in range(4)]
        wait_until(lambda: len(entered) >= 2 and all(each.running() for each in reads), "all have begun")
        thaw.set()
    assert [type(each.exception()) for each in reads] == [TransferError] * 4
    assert len(entered) == 2
