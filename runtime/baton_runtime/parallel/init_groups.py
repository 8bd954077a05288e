"""The rendezvous of a replica's ranks, and the creation of their process groups."""

import logging
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import Store, TCPStore  # type: ignore[attr-defined]

from baton_runtime.parallel.collectives import DistributedGroup
from baton_runtime.parallel.groups import ParallelGroups, RankGroup
from baton_runtime.parallel.network import interface_towards
from baton_runtime.parallel.pipeline import Pipe
from baton_runtime.topology import Topology

log = logging.getLogger(__name__)

# One node may have the weights while another fetches them for hours. A rank that dies closes its sockets,
# which ends the wait at once.
START_TIMEOUT = timedelta(hours=12)
# Beyond the watchdog's limit, so that it names a hung step first, and a rank may compile kernels meanwhile.
STEP_GRACE = timedelta(minutes=10)


def open_rendezvous(host: str) -> TCPStore:
    """Rank 0 keeps it, and tells the others its `port`. Left alone, torch would listen everywhere."""
    family = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][0]
    listener = socket.create_server((host, 0), family=family)
    port = listener.getsockname()[1]
    return TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def join(
    topology: Topology, device: torch.device, host: str, port: int, step_seconds: float
) -> ParallelGroups:
    """Waits for every rank. All give the same `host` and `port`, those of the rendezvous."""
    if topology.ranks == 1:
        return ParallelGroups()
    # gloo would take the address of the host's name, which may be a loopback one, and NCCL any interface.
    if interface := interface_towards(host, port):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        os.environ.setdefault("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", interface)  # for DeepEP
    # NCCL would take an algorithm's buffers when a message first has the size for it, after the KV pool has
    # taken what was free.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    store = TCPStore(host, port, timeout=STEP_GRACE)
    store.set_timeout(START_TIMEOUT)
    backend = _choose_backend(store, topology, device)
    if not topology.rank:
        log.info("%d ranks meet over %s", topology.ranks, backend)
    dist.init_process_group(
        "gloo", store=store, rank=topology.rank, world_size=topology.ranks, timeout=START_TIMEOUT
    )
    return _form_groups(topology, backend, timedelta(seconds=step_seconds) + STEP_GRACE)


def _choose_backend(store: Store, topology: Topology, device: torch.device) -> str:
    """NCCL, if every rank has a GPU to itself."""
    card = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"
    store.set(f"card/{topology.rank}", card)
    cards = {store.get(f"card/{rank}") for rank in range(topology.ranks)}
    if len(cards) == topology.ranks and b"cpu" not in cards:
        return "nccl"
    if device.type == "cuda" and not topology.rank:
        log.warning("some ranks share a GPU, which NCCL refuses. Collectives go through the host, slowly")
    return "gloo"


def _form_groups(topology: Topology, backend: str, timeout: timedelta) -> ParallelGroups:
    """torch has every rank name every group, in the same order."""
    tp, size, ranks = topology.tp_size, topology.attn_tp_size, topology.ranks
    stages = [range(first, first + tp) for first in range(0, ranks, tp)]
    attn_tp = [range(first, first + size) for first in range(0, ranks, size)]
    dp = [members[index::size] for members in stages for index in range(size)]
    pairs = [range(sender, sender + tp + 1, tp) for sender in range(ranks - tp)]
    formed: dict[range, DistributedGroup] = {}
    for members in dict.fromkeys([*stages, *attn_tp, *dp, *pairs]):  # equal sets are one group
        handle = dist.new_group(list(members), timeout, backend) if len(members) > 1 else None
        if handle and topology.rank in members:
            formed[members] = DistributedGroup(handle)

    def own(sets: list[range]) -> RankGroup:
        return next((formed[members] for members in sets if members in formed), RankGroup())

    def pipe(sender: int) -> Pipe | None:
        pair = formed.get(range(sender, sender + tp + 1, tp))
        return Pipe(pair, depth=topology.pp_size) if pair else None

    assert dist.group.WORLD
    replica = DistributedGroup(dist.group.WORLD)
    pp_prev, pp_next = pipe(topology.rank - tp), pipe(topology.rank)
    return ParallelGroups(topology, own(attn_tp), own(dp), own(stages), replica, pp_prev, pp_next)
