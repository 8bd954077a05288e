"""Stores in memory, without a router around them."""

import asyncio

import pytest

from baton_runtime.protocol.discovery import DnsName
from baton_runtime.router.peers import PeerSettings, RouterPeers
from baton_runtime.router.store.memory import MemoryStore
from baton_runtime.router.store.shelf import ResponseShelf
from tests.support.processes.router import until


@pytest.fixture
async def add_store():
    """One that finds only the store that it is given."""
    running = []

    async def add(known=None, secret="secret"):
        source = known and DnsName(f"127.0.0.1:{known.peers.port}")
        shelf = ResponseShelf(1 << 20, 60, lambda _: None, lambda: None)
        store = MemoryStore(shelf, RouterPeers(PeerSettings(source), secret))
        running.append((store, asyncio.gather(store.run(), store.peers.run())))
        await store.peers.discovered.wait()
        return store, shelf

    yield add
    for store, task in running:
        task.cancel()
        store.peers.close()
        await asyncio.gather(task, return_exceptions=True)


@pytest.fixture
def split():
    """Cuts stores off from each other, and returns the function that heals that."""

    async def split(*stores):
        for store in stores:
            store.peers._secret = "cut off"  # with which it dials
        for connection in list(stores[0].peers._links):
            connection.close("cut by the test")
        await until(lambda: not any(store.peers.staying() for store in stores))

        async def heal():
            for store in stores:
                store.peers._secret = "secret"
            await until(lambda: all(store.peers.staying() for store in stores))

        return heal

    return split
