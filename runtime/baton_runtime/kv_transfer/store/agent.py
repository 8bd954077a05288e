"""The store agent: a rank's subprocess that seals its KV and talks to Mooncake Store.

A call into Mooncake cannot be cancelled, and its bytes may arrive long after it has failed. A process can be
killed, and it has none of the worker's memory. It exits at the first error, and the rank starts another.
"""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import msgspec

from baton_runtime.kv_transfer.store.channel import AgentChannel, AgentSettings, ObjectList
from baton_runtime.kv_transfer.store.mooncake_client import StoreAddresses, import_store, start_client
from baton_runtime.kv_transfer.store.sealing import Sealer
from baton_runtime.kv_transfer.tiers.commands import Stored
from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.mooncake.binding import bind_to
from baton_runtime.kv_transfer.transports.mooncake.gate import GatePass, loopback_for, take_pass
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.addresses import split_address

FIND_SECONDS, RETRY_SECONDS = 2.0, 0.5
EVICTION_SECONDS = 0.05  # a full store has made room by then


class StoreAgent:
    def __init__(
        self, settings: AgentSettings, addresses: StoreAddresses, gate_pass: GatePass | None
    ) -> None:
        self._sealer, self._pass = Sealer(settings.secret, settings.namespace), gate_pass
        own = loopback_for(split_address(addresses.master)[0])  # it lends no memory, so nobody calls it
        self._store = start_client(
            own, addresses.master, 0, settings.buffer_bytes, lambda theirs, port: bind_to(theirs, own, port)
        )

    def look_up(self, channel: AgentChannel) -> None:
        channel.send(self._found(self._keys(channel.receive(ObjectList))))

    def read(self, channel: AgentChannel) -> None:
        """Answers with each object's kind, and then the bytes of those that are sound."""
        wanted, kinds, sound = channel.receive(ObjectList), bytearray(), []
        keys = self._keys(wanted)
        for name, key, sealed in zip(wanted.names, keys, self._store.get_batch(keys), strict=True):
            if not sealed:
                kinds.append(Stored.NOTHING)
            elif (opened := self._sealer.open(name, sealed)) and len(opened[1]) == wanted.size:
                kinds.append(opened[0])
                sound.append(opened[1])
            else:
                kinds.append(Stored.DAMAGED)
                self._store.remove(key, True)  # or it would keep a sound one from being written
        channel.send(kinds)
        for data in sound:
            channel.socket.sendall(data)

    def write(self, channel: AgentChannel) -> None:
        """Answers with what the store has, takes the kind and bytes of each other one, and answers again."""
        offered = channel.receive(ObjectList)
        channel.send(found := self._found(keys := self._keys(offered)))
        values = {
            key: self._sealer.seal(name, channel.take(1)[0], channel.take(offered.size))
            for name, key, is_there in zip(offered.names, keys, found, strict=True)
            if not is_there
        }
        if values and self._store.put_batch(list(values), list(values.values())):
            time.sleep(EVICTION_SECONDS)
            self._store.put_batch(list(values), list(values.values()))
            found = self._found(keys)
        else:
            found = bytes([True] * len(keys))
        channel.send(found)

    def _keys(self, objects: ObjectList) -> list[str]:
        return [self._sealer.key_of(name) for name in objects.names]

    def _found(self, keys: list[str]) -> bytes:
        """Even with no keys, it shows that the master answers."""
        results = self._store.batch_is_exist(keys or ["none"])
        if not set(results) <= {0, 1} or len(results) < len(keys):
            raise ConnectionError("the master does not answer")
        return bytes(results[: len(keys)])


def _connect(settings: AgentSettings) -> StoreAgent:
    with closing(HTTPConnection(*split_address(settings.address), timeout=FIND_SECONDS)) as http:
        http.request("GET", "/store")
        addresses = msgspec.json.decode(http.getresponse().read(4096), type=StoreAddresses)
    return StoreAgent(
        settings, addresses, take_pass(addresses.gate, settings.secret) if addresses.gate else None
    )


def _serve(answer: Callable[[AgentChannel], None], channel: AgentChannel) -> None:
    try:
        while True:
            answer(channel)
    finally:
        os._exit(1)


def main(lookups: AgentChannel, reads: AgentChannel, writes: AgentChannel) -> None:
    settings = lookups.receive(AgentSettings)
    while True:
        try:
            import_store()
            agent = _connect(settings)
            break
        except (OSError, HTTPException, msgspec.DecodeError, TransferError, ConfigurationError) as error:
            lookups.send(str(error) or repr(error))
            time.sleep(RETRY_SECONDS)
    lookups.send("")
    for task in (agent.read, reads), (agent.write, writes):
        threading.Thread(target=_serve, args=task, daemon=True).start()
    _serve(agent.look_up, lookups)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and the worker drains
    try:
        main(*(AgentChannel(socket.socket(fileno=int(number))) for number in sys.argv[1:]))
    except ConnectionError:  # the rank has gone
        os._exit(0)
