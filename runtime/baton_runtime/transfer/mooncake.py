"""Transfer over Mooncake's engine, by RDMA or TCP."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

import torch

from baton_runtime.addresses import join_address, split_address
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol import Endpoint
from baton_runtime.transfer.peer_engines import tend
from baton_runtime.transfer.read_limits import ReadLimits
from baton_runtime.transfer.transport import Reader, TransferError

log = logging.getLogger(__name__)

SCRATCH_BYTES = 64
START_TRIES = 3  # an engine finds a free port and binds it later, so another rank may take it first
# Reads from one peer share its bandwidth. If all its slots were read at once they would end together, and
# nothing would move while they are filled again. Each read also spins a core.
READS_PER_PEER = 2
# Mooncake takes its settings from the environment. The user's own win.
SETTINGS = {
    "MC_DISABLE_METACACHE": "1",  # or a peer that restarted with another data port stays unreachable
    # A read cannot be cancelled and spins a core until it gives up, so a frozen peer must end it soon.
    "MC_TCP_STATUS_TIMEOUT_SEC": "5",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "5",
    "MC_HANDSHAKE_CONNECT_TIMEOUT": "5",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",  # see peer_engines.py
    "MC_TCP_LANES_PER_PEER": str(READS_PER_PEER),
    "MC_LOG_LEVEL": "WARNING",
}


def import_engine() -> Any:
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    try:
        from mooncake.engine import TransferEngine
    except ImportError as error:
        raise ConfigurationError(
            f"Mooncake cannot be imported ({error}). It needs the `cpu` or `cuda` extra of baton-serving, "
            "and the system packages libibverbs1, ibverbs-providers, libnuma1 and libcurl4"
        ) from None
    return TransferEngine


class MooncakeTransport:
    name = "mooncake"

    def __init__(self, host: str, device: torch.device, protocol: str, rdma_devices: str | None) -> None:
        has_rdma = any(Path("/dev/infiniband").glob("uverbs*"))
        if protocol == "rdma" and not has_rdma:
            raise ConfigurationError(
                "--transfer-protocol is rdma, but there is no RDMA device in /dev/infiniband. "
                "Give the worker one, or use tcp"
            )
        self._protocol = "rdma" if has_rdma and protocol != "tcp" else "tcp"
        self._host, self._device, self._rdma_devices = host, device, rdma_devices or ""
        os.environ["MC_FORCE_HCA" if self._protocol == "rdma" else "MC_FORCE_TCP"] = "1"
        if ":" in host:
            os.environ["MC_USE_IPV6"] = "1"
        self._engine = self._start_engine(ConfigurationError)
        self._address = join_address(host, self._engine.get_rpc_port())
        self._limits = ReadLimits()
        self._scratch = self._register(torch.empty(SCRATCH_BYTES, dtype=torch.uint8))
        log.info("Mooncake listens at %s over %s", self._address, self._protocol)

    def expose(self, size: int) -> tuple[torch.Tensor, Endpoint]:
        memory = self.allocate(size)
        return memory, Endpoint(self.name, self._address, memory.data_ptr(), size)

    def allocate(self, size: int) -> torch.Tensor:
        """GPU memory where RDMA can reach it. TCP passes through the host's anyway."""
        on_gpu = self._device.type == "cuda"
        if on_gpu and self._protocol == "rdma":
            memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            if not self._engine.register_memory(memory.data_ptr(), size):
                return memory
            log.warning("RDMA cannot reach GPU memory, so KV is staged in the host's")
        return self._register(torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu))

    def open(self, endpoint: Endpoint) -> Reader:
        address, turns, failure = endpoint.address, threading.Semaphore(READS_PER_PEER), 0
        engine = self._start_engine(TransferError) if self._protocol == "tcp" else self._engine

        def read(offset: int, into: torch.Tensor) -> None:
            nonlocal failure
            source = endpoint.base + offset
            with turns, self._limits.applied_to(address):
                # Those that queued behind a failed read must not each wait for a frozen peer in turn.
                status = failure or engine.transfer_sync_read(address, into.data_ptr(), source, len(into))
                failure = failure or status
            if status:
                raise TransferError(
                    f"Mooncake's {self._protocol} read from {address} failed with status {status}"
                )

        if engine is not self._engine:
            tend(engine, split_address(address)[0], read)
        # A way that is broken then costs no slot. And a shared engine's first read from a peer blocks all
        # others until it answers: better now, when it has just answered its look-up, than with a chunk.
        read(0, self._scratch)
        return read

    def _start_engine(self, failure: type[Exception]) -> Any:
        for _ in range(START_TRIES):
            engine = import_engine()()
            try:
                status = engine.initialize(self._host, "P2PHANDSHAKE", self._protocol, self._rdma_devices)
            except RuntimeError as error:
                cause = str(error)
                continue
            if not status:
                return engine
            cause = f"status {status}"
            break
        raise failure(f"Mooncake did not start over {self._protocol} on {self._host}: {cause}")

    def _register(self, memory: torch.Tensor) -> torch.Tensor:
        if status := self._engine.register_memory(memory.data_ptr(), len(memory)):
            raise ConfigurationError(
                f"Mooncake could not register {len(memory)} bytes (status {status}). RDMA needs an "
                "unlimited memlock"
            )
        return memory
