"""Connections, over real sockets."""

import asyncio
import random
import signal
import socket
import sys
import time

import msgspec
import psutil
import pytest
import zmq

from baton_runtime.load import TierLoad
from baton_runtime.protocol import connection
from baton_runtime.protocol import messages as wire
from baton_runtime.protocol.frames import BadFrame, decode, encode
from baton_runtime.protocol.handoff import KVChunk
from tests.support.fakes.worker import SECRET, START
from tests.support.processes.router import until

pytestmark = pytest.mark.anyio

MESSAGES = [
    wire.Hello(),
    wire.Goodbye("é"),
    wire.LoadReport(wire.WorkerLoad(running=3), [2**64 - 1], [1]),
    wire.LoadReport(wire.WorkerLoad(host=TierLoad(64)), host=wire.CacheChanges([2**64 - 1], [1])),
    wire.GenerateRequest(
        1, [1, 2, 300], wire.SamplingParams(8, 0.7, stop_token_ids=(2,)), [4], 1, "127.0.0.1:1"
    ),
    wire.OutputBatch(
        [
            wire.RequestOutput(1, [5], "stop", START),
            wire.RequestOutput(2, [], failure=wire.Failure("handoff", "x")),
        ]
    ),
    KVChunk(1, 2, 0, 16, 1, 7, 0, 0.1, 0.2),
]

LISTENING_PROCESS = f"""
import asyncio, sys
from baton_runtime.protocol import connection

async def main():
    listener = connection.Listener(
        "127.0.0.1", incarnation="listener", secret={SECRET!r},
        on_message=lambda peer, message: peer.send(message), on_close=lambda *_: None,
    )
    print(listener.port, flush=True)
    await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""


class End:
    def __init__(self) -> None:
        self.messages, self.reasons, self.peers = [], [], []

    def on_message(self, peer, message) -> None:
        self.messages.append(message)
        self.peers.append(peer)

    def on_close(self, peer, reason) -> None:
        self.reasons.append(reason)

    def dial(self, port: int, secret: str = SECRET, peer: str = "listener") -> connection.Connection:
        handlers = {"on_message": self.on_message, "on_close": self.on_close}
        return connection.dial("127.0.0.1", port, peer=peer, incarnation="dialler", secret=secret, **handlers)


@pytest.fixture
async def server():
    end = End()
    end.listener = connection.Listener(
        "127.0.0.1", incarnation="listener", secret=SECRET, on_message=end.on_message, on_close=end.on_close
    )
    end.port = end.listener.port
    yield end
    end.listener.close("the test is over")


@pytest.fixture
async def echo_process():
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", LISTENING_PROCESS, stdin=pipe, stdout=pipe
    )
    yield process, int(await process.stdout.readline())
    if process.returncode is None:
        process.kill()
    await process.wait()


def bare_socket(port: int) -> zmq.Socket:
    """A peer that holds the secret and sends whatever it likes."""
    raw = zmq.Context.instance().socket(zmq.DEALER)
    raw.linger = 0
    raw.curve_serverkey = zmq.curve_public(connection._listener_key(SECRET, "listener"))
    raw.curve_publickey, raw.curve_secretkey = zmq.curve_keypair()
    raw.connect(f"tcp://127.0.0.1:{port}")
    return raw


async def still_works(server) -> None:
    peer = End().dial(server.port)
    peer.send(wire.Abort(7))
    await until(lambda: wire.Abort(7) in server.messages)
    peer.close("done")


async def test_messages_arrive_in_order_both_ways_before_the_reason_for_closing(server):
    client, sent = End(), [wire.Abort(n) for n in range(2000)]
    peer = client.dial(server.port)
    for message in sent:
        peer.send(message)
    await until(lambda: len(server.messages) == len(sent))
    for message in sent:
        server.peers[0].send(message)
    server.listener.close("leaving")
    time.sleep(0.2)  # so that the dialler finds the messages and the closed connection together
    peer.send(wire.Abort(0))
    await until(lambda: client.reasons)
    assert server.messages == client.messages == sent
    assert server.reasons == client.reasons == ["leaving"]


@pytest.mark.parametrize("wrong", [{"secret": "another"}, {"peer": "an earlier incarnation"}])
async def test_a_dialler_with_another_secret_or_incarnation_is_refused(server, wrong):
    client = End()
    peer = client.dial(server.port, **wrong)
    peer.send(wire.Subscribe())
    await until(lambda: client.reasons)
    assert (client.reasons, peer.heard_at, server.messages) == (["the connection was lost"], None, [])


async def test_peers_without_the_handshake_get_nothing_through(server):
    with (
        zmq.Context.instance().socket(zmq.DEALER) as plain,
        socket.create_connection(("127.0.0.1", server.port)) as noise,
    ):
        plain.linger = 0
        plain.connect(f"tcp://127.0.0.1:{server.port}")
        for message in (wire.Hello(), wire.Subscribe()):
            plain.send(encode("dialler", message))
        noise.sendall(random.Random(0).randbytes(4096))
        await asyncio.sleep(0.2)
        await still_works(server)
    assert server.messages == [wire.Abort(7)]


@pytest.mark.parametrize(
    ("frame", "reason"),
    [
        (b"", "malformed"),
        (b"\xc1\xff", "malformed"),
        (msgspec.msgpack.encode([wire.VERSION, "dialler", {"type": "Abort", "id": "x"}]), "malformed"),
        (msgspec.msgpack.encode([wire.VERSION + 1, "dialler", {}]), "protocol version"),
        (encode("somebody else", wire.Subscribe()), "another incarnation"),
    ],
)
async def test_a_bad_frame_closes_its_own_connection_and_no_other(server, frame, reason):
    with bare_socket(server.port) as raw:
        for data in (
            frame,
            encode("dialler", wire.Hello()),
            frame,
            encode("dialler", wire.Subscribe()),
        ):
            raw.send(data)
        await until(lambda: server.reasons)
        assert reason in server.reasons[0]
        await still_works(server)
    assert server.messages == [wire.Abort(7)]


def test_the_decoder_raises_nothing_but_bad_frame():
    rng, frames = random.Random(0), [encode("sender", message) for message in MESSAGES]
    assert [decode(frame)[1] for frame in frames] == MESSAGES
    # Deep nesting, lengths with nothing behind them, and a timestamp beyond any date.
    traps = [
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc7\x0c\xff" + b"\x7f" * 12,
    ]
    refused = 0
    for _ in range(30_000):
        data = bytearray(rng.choice(frames))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            splice = rng.choice(traps) if rng.random() < 0.05 else rng.randbytes(rng.randint(0, 2))
            data[at : at + rng.randint(0, 2)] = splice
        try:
            decode(bytes(data))
        except BadFrame:
            refused += 1
    assert 15_000 < refused < 30_000


def test_a_field_added_later_is_ignored():
    frame = msgspec.msgpack.encode(
        [wire.VERSION, "sender", {"type": "Abort", "id": 1, "added": [1]}, "added"]
    )
    assert decode(frame) == ("sender", wire.Abort(1))


async def test_a_dead_or_absent_peer_is_noticed_without_heartbeats(echo_process, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 3600)
    (process, port), client = echo_process, End()
    client.dial(port).send(wire.Subscribe())
    await until(lambda: client.messages)
    process.kill()
    await until(lambda: client.reasons)
    await process.wait()
    client.dial(port)
    await until(lambda: len(client.reasons) == 2)
    assert client.reasons == ["the connection was lost"] * 2


async def test_a_listener_notices_a_dialler_that_vanishes(server, monkeypatch):
    monkeypatch.setattr(connection, "SILENT_HEARTBEATS", 10**6)
    with bare_socket(server.port) as raw:
        for message in (wire.Hello(), wire.Subscribe()):
            raw.send(encode("dialler", message))
        await until(lambda: server.messages)
    assert await until(lambda: server.reasons) == ["the connection was lost"]


async def test_a_frozen_peer_is_given_up_and_can_be_dialled_once_it_thaws(echo_process, monkeypatch):
    monkeypatch.setattr(connection, "SILENT_HEARTBEATS", 3)
    (process, port), client = echo_process, End()
    client.dial(port).send(wire.Abort(1))
    await until(lambda: client.messages)
    process.send_signal(signal.SIGSTOP)
    assert "no heartbeat" in (await until(lambda: client.reasons))[0]
    process.send_signal(signal.SIGCONT)
    peer = client.dial(port)
    peer.send(wire.Abort(2))
    await until(lambda: client.messages == [wire.Abort(1), wire.Abort(2)])
    peer.close("done")


async def test_neither_idleness_nor_a_pause_of_our_own_closes_a_connection(server, monkeypatch):
    monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.04)
    peer = (client := End()).dial(server.port)
    await until(lambda: peer.heard_at)
    time.sleep(0.7)
    await asyncio.sleep(0.7)
    assert client.reasons == server.reasons == []
    peer.close("done")


async def test_closed_connections_leave_no_descriptor(server):
    await still_works(server)
    before = psutil.Process().num_fds()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for _ in range(30):
            client = End()
            client.dial(server.port, secret="another")
            client.dial(unused.getsockname()[1])
            client.dial(server.port).close("before the handshake")
            peer = client.dial(server.port)
            await until(lambda peer=peer: peer.heard_at)
            peer.close("after it")
            await until(lambda client=client: len(client.reasons) == 4)
    await until(lambda: psutil.Process().num_fds() <= before)


async def test_a_message_that_cannot_be_handled_closes_its_connection_and_is_not_swallowed():
    errors, closed = [], asyncio.Event()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: errors.append(context))
    listener = connection.Listener(
        "127.0.0.1", incarnation="a", secret="s", on_message=lambda *_: 1 / 0, on_close=lambda *_: None
    )
    peer = connection.dial(
        "127.0.0.1", listener.port, peer="a", incarnation="b", secret="s",
        on_message=lambda *_: None, on_close=lambda *_: closed.set(),
    )  # fmt: skip
    peer.send(wire.Abort(1))
    await asyncio.wait_for(closed.wait(), 5)
    listener.close("done")
    assert [type(context["exception"]) for context in errors] == [ZeroDivisionError]
