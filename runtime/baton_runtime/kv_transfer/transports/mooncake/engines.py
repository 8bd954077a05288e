"""Starting Mooncake's engines: their settings, and where they listen."""

import os
import socket
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from baton_runtime.kv_transfer.transports.mooncake.binding import Bind, Unconfined, bind_to, binding_with
from baton_runtime.kv_transfer.transports.mooncake.gate import PortGate, loopback_for
from baton_runtime.kv_transfer.transports.mooncake.peer_engines import free_listener
from baton_runtime.options import ConfigurationError

START_TRIES = 3  # an engine finds a free port and binds it later, so another rank may take it first
# Reads from one peer share its bandwidth. If all its slots were read at once they would end together, and
# nothing would move while they are filled again. Each read also spins a core.
READS_PER_PEER = 2
# A read cannot be cancelled and spins a core until it gives up, so a frozen peer must end it soon.
STALL_SECONDS = "5"
# Mooncake takes its settings from the environment. The user's own win.
SETTINGS = {
    "MC_TCP_STATUS_TIMEOUT_SEC": STALL_SECONDS,
    "MC_TCP_PROGRESS_TIMEOUT_SEC": STALL_SECONDS,
    "MC_HANDSHAKE_CONNECT_TIMEOUT": STALL_SECONDS,
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # see peer_engines.py
    "MC_TCP_LANES_PER_PEER": str(READS_PER_PEER),
    "MC_LOG_LEVEL": "WARNING",
}
KERNEL_MODULES = Path("/sys/module")

_starting = threading.Lock()  # a start borrows the environment and Mooncake's `bind`


class StartError(Exception):
    pass


def import_engine() -> Any:
    # Mooncake assumes this module. Told that it is absent, it registers GPU memory by DMA-BUF.
    has_peermem = any((KERNEL_MODULES / name).exists() for name in ("nvidia_peermem", "nv_peer_mem"))
    for name, value in (SETTINGS | {"WITH_NVIDIA_PEERMEM": str(int(has_peermem))}).items():
        os.environ.setdefault(name, value)
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise ConfigurationError(
            f"Mooncake cannot be imported ({error}). It needs the `cpu` or `cuda` extra of baton-serving, "
            "and the system packages libibverbs1, ibverbs-providers, libnuma1 and libcurl4"
        ) from None
    return TransferEngine


class MooncakeEngines:
    """Every engine listens on loopback. Peers on other hosts reach those that serve through `gate`."""

    def __init__(self, host: str, listen_host: str, secret: str) -> None:
        self.gate: PortGate | None = None
        self._host, self._listen_host, self._secret = host, listen_host, secret
        if ":" in host:
            os.environ["MC_USE_IPV6"] = "1"
        import_engine()

    def serve_rdma(self, devices: str) -> Any:
        """It also reads. Only the limit on a whole read applies to RDMA, and TCP may rightly take longer."""
        limit = os.environ.get("MC_TRANSFER_TIMEOUT", STALL_SECONDS)
        with _starting, _environment(MC_FORCE_TCP=None, MC_FORCE_HCA="1", MC_TRANSFER_TIMEOUT=limit):
            return self._serve("rdma", devices)

    def serve_tcp(self) -> Any:
        with _starting:
            return self._serve("tcp", "")

    def start_tcp_reader(self) -> Any:
        """Nobody has a reason to call it."""
        with _starting:
            try:
                return self._start("tcp", "", self._bind_to_loopback)[0]
            except ConfigurationError as error:
                raise StartError(str(error)) from None

    def _serve(self, protocol: str, devices: str) -> Any:
        if self._listen_host == loopback_for(self._host):
            engine, port = self._start(protocol, devices, self._bind_to_loopback)
        else:
            gate = self.gate = self.gate or PortGate(self._host, self._listen_host, self._secret)
            try:
                engine, port = self._start(protocol, devices, gate.bind)
                gate.open_ports()
            finally:
                gate.drop_ports()
        weakref.finalize(self, lambda _: free_listener(port), engine)  # which keeps the engine until then
        return engine

    def _bind_to_loopback(self, theirs: socket.socket, port: int) -> None:
        bind_to(theirs, loopback_for(self._host), port)

    def _start(self, protocol: str, devices: str, bind: Bind) -> tuple[Any, int]:
        """Also returns the handshake port on which it really listens."""
        if protocol == "tcp":
            os.environ.setdefault("MC_FORCE_TCP", "1")
        for _ in range(START_TRIES):
            engine, status = import_engine()(), None
            try:
                with binding_with(bind) as ports:
                    status = engine.initialize(self._host, "P2PHANDSHAKE", protocol, devices)
            except RuntimeError as error:
                cause = str(error)
            except Unconfined as error:
                free_listener(ports[0] if ports else engine.get_rpc_port())
                del engine  # which closes its ports now, and not with the traceback
                raise ConfigurationError(
                    f"this build of Mooncake would let anyone read and write KV: {error}. Install the wheel "
                    "that Baton's `cpu` or `cuda` extra names, or on one host use --transfer-backend local"
                ) from None
            if status == 0:
                return engine, ports[0]
            if ports:
                free_listener(ports[0])
            del engine
            if status:
                cause = f"status {status}"
                break
        raise StartError(f"Mooncake did not start over {protocol} on {self._host}: {cause}")


@contextmanager
def _environment(**values: str | None) -> Iterator[None]:
    def apply(settings: dict[str, str | None]) -> None:
        for name, value in settings.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)
