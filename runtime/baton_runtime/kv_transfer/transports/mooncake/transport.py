"""Transfer over Mooncake's engine, by RDMA or TCP.

Under `auto` each pair of ranks settles its own protocol, since RDMA may work in only some pods of a pool.
So a rank offers TCP beside RDMA.
"""

import logging
import threading
from pathlib import Path
from typing import Any

import torch

from baton_runtime.kv_transfer.transports.errors import TransferError
from baton_runtime.kv_transfer.transports.interface import Reader
from baton_runtime.kv_transfer.transports.mooncake.engines import READS_PER_PEER, MooncakeEngines, StartError
from baton_runtime.kv_transfer.transports.mooncake.gate import GatePass, take_pass
from baton_runtime.kv_transfer.transports.mooncake.peer_engines import tend
from baton_runtime.kv_transfer.transports.mooncake.read_limits import ReadLimits
from baton_runtime.options import ConfigurationError
from baton_runtime.protocol.addresses import join_address, split_address
from baton_runtime.protocol.worker_info import StagingEndpoint

log = logging.getLogger(__name__)

SCRATCH_BYTES = 64
RDMA_DEVICES = Path("/dev/infiniband")


class MooncakeTransport:
    """Peers reach it at `host`, and it listens on `listen_host`."""

    name = "mooncake"

    def __init__(
        self,
        host: str,
        listen_host: str,
        secret: str,
        device: torch.device,
        protocol: str,
        rdma_devices: str | None = None,
    ) -> None:
        self._host, self._secret, self._device, self._protocol = host, secret, device, protocol
        self._engines, self._limits = MooncakeEngines(host, listen_host, secret), ReadLimits()
        self.protocols: set[str] = set()
        self._rdma: Any = None  # one engine for all peers
        self._scratch = torch.empty(SCRATCH_BYTES, dtype=torch.uint8)
        if protocol != "tcp" and any(RDMA_DEVICES.glob("uverbs*")):
            self._start_rdma(rdma_devices or "")
        elif protocol == "rdma":
            self._give_up_rdma(f"there is no RDMA device in {RDMA_DEVICES}", "Give the worker one")

    def expose(self, size: int) -> tuple[torch.Tensor, StagingEndpoint]:
        memory, address = self.allocate(size), ""
        if self._protocol != "rdma":
            try:
                engine = self._engines.serve_tcp()
            except StartError as error:
                raise ConfigurationError(str(error)) from None
            if status := engine.register_memory(memory.data_ptr(), size):
                raise ConfigurationError(f"Mooncake could not register {size} bytes (status {status})")
            address = self._announce(engine, "tcp")
        rdma_address = join_address(self._host, self._rdma.get_rpc_port()) if self._rdma else ""
        gate_port = self._engines.gate.port if self._engines.gate else 0
        return memory, StagingEndpoint(self.name, address, memory.data_ptr(), size, rdma_address, gate_port)

    def allocate(self, size: int) -> torch.Tensor:
        """GPU memory where RDMA can reach it. TCP passes through the host's anyway."""
        on_gpu = self._device.type == "cuda"
        if on_gpu and self._rdma:
            memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            if not self._rdma.register_memory(memory.data_ptr(), size):
                return memory
            log.warning(
                "RDMA cannot reach GPU memory, so KV is staged in the host's. GPUDirect needs the "
                "nvidia-peermem module, or DMA-BUF and NVIDIA's open kernel modules"
            )
        memory = torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu)
        self._register(memory)
        return memory

    def open(self, endpoint: StagingEndpoint) -> Reader:
        host, _ = split_address(endpoint.address or endpoint.rdma_address)
        passes = (
            [take_pass(join_address(host, endpoint.gate_port), self._secret)] if endpoint.gate_port else []
        )
        may_use_tcp = endpoint.address and self._protocol != "rdma"
        if (engine := self._rdma) and endpoint.rdma_address:
            try:
                # The side that is read may call back, to learn of this one's cards.
                back = [self._engines.gate.admit(host)] if self._engines.gate else []
                return self._reader(engine, "rdma", endpoint.rdma_address, endpoint.base, passes + back)
            except TransferError as error:
                if not may_use_tcp:
                    raise
                log.warning("%s, so KV from there comes over TCP", error)
        if not may_use_tcp:
            strict, other = ("this worker", "that one") if endpoint.address else ("that worker", "this one")
            raise TransferError(
                f"{strict} has --transfer-protocol rdma, and {other} does not use RDMA. Give both auto"
            )
        try:
            engine = self._engines.start_tcp_reader()
        except StartError as error:
            raise TransferError(str(error)) from None
        return self._reader(engine, "tcp", endpoint.address, endpoint.base, passes)

    def _reader(self, engine: Any, protocol: str, address: str, base: int, passes: list[GatePass]) -> Reader:
        turns, failure = threading.Semaphore(READS_PER_PEER), 0

        def read(offset: int, into: torch.Tensor) -> None:
            nonlocal failure
            with turns, self._limits.applied_to(address):
                # Those that queued behind a failed read must not each wait for a frozen peer in turn.
                status = failure or engine.transfer_sync_read(
                    address, into.data_ptr(), base + offset, len(into)
                )
                failure = failure or status
            if status:
                passes.clear()  # otherwise they go with this function
                raise TransferError(f"Mooncake's {protocol} read from {address} failed with status {status}")

        if protocol == "tcp":
            tend(engine, split_address(address)[0], read)
        # A way that is broken then costs no slot. And a shared engine's first read from a peer blocks all
        # others until it answers: better now, when it has just answered its look-up, than with a chunk.
        read(0, self._scratch)
        self.protocols.add(protocol)
        return read

    def _start_rdma(self, devices: str) -> None:
        try:
            self._rdma = self._engines.serve_rdma(devices)
        except StartError as error:
            remedy = "Check that a device which --disaggregation-ib-device allows has an active port"
            self._give_up_rdma(str(error), remedy)
        self._register(self._scratch)
        if self._rdma:
            self._announce(self._rdma, "rdma")

    def _register(self, memory: torch.Tensor) -> None:
        """TCP reads into any memory."""
        if self._rdma and (status := self._rdma.register_memory(memory.data_ptr(), len(memory))):
            cause = f"Mooncake could not register {len(memory)} bytes for RDMA (status {status})"
            self._give_up_rdma(cause, "Give the worker an unlimited memlock")

    def _give_up_rdma(self, cause: str, remedy: str) -> None:
        if self._protocol == "rdma":
            raise ConfigurationError(
                f"--transfer-protocol is rdma, but {cause}. {remedy}, or use auto or tcp"
            )
        log.warning("KV moves over TCP, because %s. %s", cause, remedy)
        self._rdma = None

    def _announce(self, engine: Any, protocol: str) -> str:
        address = join_address(self._host, engine.get_rpc_port())
        reach = "for holders of the service secret" if self._engines.gate else "on loopback only"
        log.info("Mooncake listens at %s over %s, %s", address, protocol, reach)
        return address
