"""Ranks finding their leader, over real connections and without torch."""

import asyncio
import re
import socket
from contextlib import suppress

import pytest

from baton_runtime.__main__ import build_parser
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol.addresses import split_address
from baton_runtime.protocol.messages import Join
from baton_runtime.worker import rendezvous
from baton_runtime.worker.pod import RankPlacement
from baton_runtime.worker.rendezvous import Followers, LoadModel, follow
from baton_runtime.worker.rpc import Rpc

SECRET, SETTINGS = "secret", {"--tp-size": "3"}


@pytest.fixture
def address(monkeypatch, caplog):
    monkeypatch.setattr(rendezvous, "RETRY_SECONDS", 0.01)
    caplog.set_level("INFO", "baton_runtime")
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"localhost:{free.getsockname()[1]}"


class Leader:
    """Of three ranks."""

    def __init__(self, address):
        self.rpc, self.exit_reasons = Rpc(), asyncio.Queue()
        self.followers = Followers(3, SETTINGS, self.rpc, self.exit_reasons.put_nowait)
        self.followers.listen("127.0.0.1", address, SECRET)

    async def load_all(self):
        await self.followers.gather()
        return await self.rpc.gather([2, 1], LoadModel(("", 0)), str)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.followers.close("it has gone")


class FakeFollower:
    def __init__(self, name, rank, address, secret=SECRET, settings=SETTINGS):
        self.rpc, loading = Rpc(), asyncio.Event()
        self.rpc.serve(LoadModel, lambda _, reply: (loading.set(), reply(name)))
        self.following = asyncio.create_task(follow(Join(rank, address, settings), secret, self.rpc, loading))

    def die(self):
        self.following.cancel()
        self.rpc.connections[0].close("it has died")


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def is_free(address):
    """ZMQ's own thread gives a port up, some time after the close."""
    with suppress(OSError), socket.create_server(("127.0.0.1", split_address(address)[1])):
        return True
    return False


def run(scene):
    asyncio.run(asyncio.wait_for(scene(), 30))


def test_until_all_have_joined_any_may_come_and_go(address):
    async def scene():
        FakeFollower("patient", 1, address)
        with Leader(address) as earlier:
            await until(lambda: earlier.followers.missing == "waiting for rank 2")
        await until(lambda: is_free(address))
        with Leader(address) as leader:
            await until(lambda: leader.followers.missing == "waiting for rank 2")
            leader.rpc.connections[1].close("a hiccup")
            await asyncio.sleep(0)
            FakeFollower("late", 2, address)
            assert await leader.load_all() == ["late", "patient"]
            assert leader.exit_reasons.empty()

    run(scene)


def test_a_rank_that_gives_up_on_a_leader_that_is_still_importing_joins_again(address):
    async def scene():
        with Leader(address) as leader:
            impatient, _ = FakeFollower("impatient", 1, address), FakeFollower("patient", 2, address)
            await until(lambda: not leader.followers.missing)
            connection = leader.rpc.connections[1]
            impatient.rpc.connections[0].close("no heartbeat for 6 s")
            await until(lambda: connection.closed)
            await asyncio.sleep(0)
            assert leader.exit_reasons.empty()
            assert await leader.load_all() == ["patient", "impatient"]

    run(scene)


def test_a_loss_then_ends_them_all_and_a_replacement_waits_for_the_next_leader(address, caplog):
    async def scene():
        with Leader(address) as leader:
            first, second = FakeFollower("old", 1, address), FakeFollower("old", 2, address)
            await leader.load_all()
            FakeFollower("new", 1, address)
            await until(lambda: "an earlier start of this replica still has rank 1" in caplog.text)
            first.die()
            assert await leader.exit_reasons.get() == "lost rank 1: it has died"
        assert await second.following == "it has gone"
        await until(lambda: is_free(address))
        with Leader(address) as leader:
            FakeFollower("new", 2, address)
            assert await leader.load_all() == ["new", "new"]

    run(scene)


def test_ranks_of_another_service_or_replica_are_kept_out_and_say_why(address, caplog):
    async def scene():
        with Leader(address) as leader:
            FakeFollower("stranger", 1, address, secret="another")
            FakeFollower("neighbour", 2, address.replace("localhost", "127.0.0.1"))
            await until(lambda: "another service secret" in caplog.text)
            await until(lambda: f"this is the leader of --dist-init-addr {address}" in caplog.text)
            assert leader.followers.missing == "waiting for ranks 1, 2"

    run(scene)


def test_a_node_with_other_options_is_an_error_that_names_them(address):
    async def scene():
        with Leader(address) as leader:
            FakeFollower("wide", 7, address, settings={"--tp-size": "8"})
            assert str(await leader.exit_reasons.get()) == "rank 7: --tp-size is 8 there and 3 on rank 0"

    run(scene)


def test_a_busy_port_is_an_error():
    async def scene():
        with socket.create_server(("127.0.0.1", 0)) as busy:
            Leader(f"localhost:{busy.getsockname()[1]}")

    with pytest.raises(ConfigurationError, match=r"cannot listen on .*already in use"):
        run(scene)


def placement(flags):
    parsed = build_parser().parse_args(["worker", "--role=decode", "--model=m", *flags.split()])
    return RankPlacement.of(parsed, EngineOptions.from_flags(parsed))


@pytest.mark.parametrize(
    ("flags", "gpus", "rank", "device", "sharers"),
    [
        ("--tp-size=8 --nnodes=2 --node-rank=1 --dist-init-addr=a:1 --local-rank=3", 4, 7, "cuda:3", 1),
        ("--tp-size=2 --pp-size=2 --device=cuda --local-rank=2", 2, 2, "cuda:0", 2),
        ("--tp-size=2 --device=cuda:1", 2, 0, "cuda:1", 2),
        ("--device=cuda:3,cuda:1 --local-rank=1", 4, 1, "cuda:1", 1),
        ("--tp-size=4 --device=cpu", 4, 0, "cpu", 4),
    ],
)
def test_a_nodes_ranks_take_its_devices_in_turn(flags, gpus, rank, device, sharers):
    assert (placement(flags).topology.rank, *placement(flags).device(gpus)) == (rank, device, sharers)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--nnodes=2", "needs --dist-init-addr"),
        ("--nnodes=2 --node-rank=2", "below --nnodes 2"),
        ("--nnodes=2 --dist-init-addr=leader", "'leader' is not HOST:PORT"),
        ("--nnodes=2 --dist-init-addr=leader:70000", "is not HOST:PORT"),
        ("--nnodes=2 --dist-init-addr=a:1 --tp-size=3", "does not divide the 3 ranks"),
        ("--tp-size=4 --device=cuda:0,cuda:1", "2 devices for this node's 4 ranks"),
    ],
)
def test_flags_that_cannot_make_a_replica_are_refused(flags, message):
    with pytest.raises(ConfigurationError, match=re.escape(message)):
        placement(flags)
