"""A rank's client against the real Mooncake Store, which listens behind its gate on a loopback address."""

import os
import socket
import subprocess
import sys

import httpx
import pytest

from baton_runtime.kv_transfer.store.channel import AgentSettings
from baton_runtime.kv_transfer.store.client import StoreClient
from baton_runtime.kv_transfer.store.sealing import Sealer
from baton_runtime.kv_transfer.tiers.commands import Stored
from baton_runtime.options import SECRET_ENV
from baton_runtime.protocol.addresses import split_address
from tests.support.processes.deployment import SECRET, Process, require_mooncake

HOST, SIZE = "127.0.0.2", 1 << 20
# What a pod of the service could do with the secret of the gate, but without a worker's code.
OVERWRITE = """
import os, sys
from baton_runtime.kv_transfer.store.agent import _connect
from baton_runtime.kv_transfer.store.channel import AgentSettings
store = (agent := _connect(AgentSettings(sys.argv[1], sys.argv[2], "", 8 << 20)))._store
value = bytearray(store.get(sys.argv[3]))
value[-100] ^= 1
os._exit(store.remove(sys.argv[3], True) or store.put(sys.argv[3], value))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require_mooncake()
    folder = tmp_path_factory.mktemp("store")
    command = [sys.executable, "-m", "baton_runtime", "store", "--size=32Mi", f"--host={HOST}"]
    process = Process(command, folder / "address", folder / "log", os.environ | {SECRET_ENV: SECRET})
    yield process
    process.kill()


def connected(server, secret=SECRET, namespace="model"):
    client = StoreClient(AgentSettings(server.address, secret, namespace, 32 << 20))
    assert client.has_tried.wait(30)
    return client


@pytest.fixture(scope="module")
def client(server):
    yield (client := connected(server))
    client.close()


def slot(data=None):
    view = memoryview(bytearray(data or SIZE))
    return [view[:1000], view[1000:]]


@pytest.mark.slow
def test_what_was_written_is_read_back_with_its_kind(client):
    data, kinds = [os.urandom(SIZE) for _ in range(2)], bytes([Stored.WHOLE, Stored.WITHOUT_DRAFTS])
    assert client.write([b"a", b"b"], [slot(each) for each in data], kinds) == bytes([Stored.WHOLE] * 2)
    assert client.write([b"a"], [slot()], kinds[:1]) == bytes([Stored.NOTHING])
    assert client.look_up([b"b", b"unknown"]) == bytes([1, 0])
    into = [slot() for _ in range(3)]
    assert client.read([b"unknown", b"a", b"b"], into) == bytes([Stored.NOTHING]) + kinds
    assert [b"".join(each) for each in into] == [bytes(SIZE), *data]


@pytest.mark.slow
def test_a_changed_object_is_not_used_and_can_be_written_again(server, client):
    client.write([b"c"], [slot(os.urandom(SIZE))], bytes([Stored.WHOLE]))
    key = Sealer(SECRET, "model").key_of(b"c")
    subprocess.run([sys.executable, "-c", OVERWRITE, server.address, SECRET, key], check=True)
    assert client.read([b"c"], [into := slot()]) == bytes([Stored.DAMAGED])
    assert b"".join(into) == bytes(SIZE)
    assert client.write([b"c"], [slot()], bytes([Stored.WHOLE])) == bytes([Stored.WHOLE])


@pytest.mark.slow
def test_a_host_without_the_secret_does_not_get_through_the_gate(server, caplog):
    stranger = connected(server, "another secret")
    stranger.close()
    assert stranger.look_up([b"a"]) is None
    assert "refused this worker's service secret" in caplog.text
    master = httpx.get(f"http://{server.address}/store", trust_env=False).json()["master"]
    with socket.create_connection(split_address(master), 5, ("127.0.0.3", 0)) as connection:
        assert connection.recv(1) == b""


@pytest.mark.slow
def test_a_full_store_refuses_or_evicts_and_goes_on_answering(client):
    names = [b"full %d" % number for number in range(48)]
    results = b"".join(
        client.write(names[at : at + 4], [slot()] * 4, bytes([1] * 4)) for at in range(0, 48, 4)
    )
    assert set(results) <= {Stored.WHOLE, Stored.DAMAGED}
    assert 0 < sum(client.look_up(names)) < 32


def test_a_sealed_object_opens_only_under_its_own_secret_namespace_and_name():
    sealer, data = Sealer("secret", "model"), b"the KV of a prompt"
    sealed = sealer.seal(b"name", 2, data)
    assert (sealer.open(b"name", sealed), data in sealed) == ((2, data), False)
    for other in Sealer("other", "model"), Sealer("secret", "other"):
        assert other.open(b"name", sealed) is None
        assert other.key_of(b"name") != sealer.key_of(b"name")
    for name, changed in (b"other", sealed), (b"name", b"\1" + sealed[1:]), (b"name", sealed[:5]):
        assert sealer.open(name, changed) is None
