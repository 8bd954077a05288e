"""A pod's ranks: their numbers and devices, and the subprocesses that the pod's first rank starts."""

import argparse
import asyncio
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.protocol.addresses import split_address
from baton_runtime.topology import Topology

REAP_SECONDS = 5


def check_address(address: str, flag: str) -> None:
    if not (re.fullmatch(r".+:[0-9]{1,5}", address) and 0 < split_address(address)[1] < 65536):
        raise ConfigurationError(f"{flag} {address!r} is not HOST:PORT")


@dataclass(frozen=True)
class RankPlacement:
    """This process's rank in its replica and in its pod."""

    topology: Topology
    local_rank: int
    local_ranks: int
    devices: list[str]  # one for each local rank, or one for all

    @classmethod
    def of(cls, flags: argparse.Namespace, options: EngineOptions) -> Self:
        nodes, devices = flags.nnodes, flags.device.split(",")
        if not 0 <= flags.node_rank < nodes:
            raise ConfigurationError(
                f"--node-rank {flags.node_rank} must be from 0 and below --nnodes {nodes}"
            )
        if nodes > 1 and not flags.dist_init_addr:
            raise ConfigurationError(f"--nnodes {nodes} needs --dist-init-addr, node 0's HOST:PORT")
        if flags.dist_init_addr:
            check_address(flags.dist_init_addr, "--dist-init-addr")
        topology = Topology.of(options, nodes * len(devices))
        each, spare = divmod(topology.ranks, nodes)
        if spare:
            raise ConfigurationError(
                f"--nnodes {nodes} does not divide the {topology.ranks} ranks "
                f"of --tp-size {topology.tp_size} "
                f"and --pp-size {topology.pp_size}"
            )
        if len(devices) not in (1, each):
            raise ConfigurationError(f"--device names {len(devices)} devices for this node's {each} ranks")
        rank = flags.node_rank * each + flags.local_rank
        return cls(replace(topology, rank=rank), flags.local_rank, each, devices)

    def device(self, gpus: int) -> tuple[str, int]:
        """This rank's device on a node with that many GPUs, and how many of the pod's ranks are on it."""
        names = self.devices * (self.local_ranks // len(self.devices))
        for index, name in enumerate(names):
            if name in ("auto", "cuda") and gpus:
                names[index] = f"cuda:{index % gpus}"
        return names[self.local_rank], names.count(names[self.local_rank])


class LocalRanks:
    """The pod's other ranks. Each is this process's own command with another `--local-rank`."""

    def __init__(self) -> None:
        self._processes: list[subprocess.Popen[bytes]] = []

    def start(self, placement: RankPlacement, leader: str, on_exit: Callable[[str], None]) -> None:
        """Call it on the main thread: `die_with_parent` watches the thread, not the process."""
        loop = asyncio.get_running_loop()

        def watch(process: subprocess.Popen[bytes], rank: int) -> None:
            status = process.wait()
            reason = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            loop.call_soon_threadsafe(on_exit, f"rank {rank} {reason}")

        for index in range(1, placement.local_ranks):
            own = [f"--local-rank={index}", f"--dist-init-addr={leader}", "--exit-with-stdin"]
            process = subprocess.Popen([sys.executable, *sys.orig_argv[1:], *own], stdin=subprocess.PIPE)
            self._processes.append(process)
            threading.Thread(
                target=watch, args=(process, placement.topology.rank + index), daemon=True
            ).start()

    def kill(self) -> None:
        """Waits too, so that their memory is free for a restart and no line of theirs follows ours."""
        for process in self._processes:
            process.kill()
        for process in self._processes:
            try:
                process.wait(REAP_SECONDS)
            except subprocess.TimeoutExpired:  # it is stuck in a driver, and will say no more
                return
