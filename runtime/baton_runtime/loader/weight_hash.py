"""A hash of every byte of a checkpoint's tensors, however they are divided among files and ranks."""

import ctypes
import hashlib
import socket
from concurrent.futures import ThreadPoolExecutor

from xxhash import xxh3_64

from baton_runtime.loader.tensor_files import TensorFiles
from baton_runtime.loader.weights import require_same_names
from baton_runtime.options import ConfigurationError
from baton_runtime.parallel.groups import RankGroup

THREADS = 4
ABSENT = 2**63 - 1  # above every hash, so that `RankGroup.all_min` passes over it


class WeightHash:
    """Hashes in the background. Start it once the weights are loaded, so that it finds them in memory.

    Every rank of the replica makes one, and asks for its `result`.
    """

    def __init__(self, stored: TensorFiles, replica: RankGroup) -> None:
        self._stored, self._replica, self._names = stored, replica, sorted(stored)
        require_same_names(self._names, replica)
        threads = ThreadPoolExecutor(THREADS, "weight-hash")
        share = self._own_share()
        self._parts = [threads.submit(self._hash_tensors, share[n::THREADS]) for n in range(THREADS)]
        threads.shutdown(wait=False)

    def result(self) -> str:
        own = {name: value for part in self._parts for name, value in part.result().items()}
        self._stored.check_unchanged()
        lowest = self._replica.all_min([own.get(name, ABSENT) for name in self._names])
        negated = self._replica.all_min([-own.get(name, 0) for name in self._names])
        for name, low, high in zip(self._names, lowest, negated, strict=True):
            if low != -high:
                raise ConfigurationError(
                    f"the weights differ among the ranks of this replica, in {name}. "
                    "Give every node the same revision"
                )
        return hashlib.sha256(repr(lowest).encode()).hexdigest()

    def _own_share(self) -> list[str]:
        """In each copy of the files, one of the ranks that used a tensor hashes it.

        So a node reads only what it has loaded, and nodes whose copies differ find out. Tensors that no rank
        used are dealt out to all.
        """
        replica, names, used = self._replica, self._names, self._stored.used
        unused = replica.all_min([name not in used for name in names])
        share = [name for i, name in enumerate(names) if unused[i] and i % replica.size == replica.rank]
        own_copy = _hash(repr((socket.gethostname(), self._stored.stamps)))
        copies = replica.all_min(
            [own_copy if rank == replica.rank else ABSENT for rank in range(replica.size)]
        )
        bids = [_hash(f"{replica.rank} {name}") if name in used else ABSENT for name in names]
        for copy in sorted(set(copies)):
            best = replica.all_min(bids if copy == own_copy else [ABSENT] * len(names))
            if copy == own_copy:
                share += [name for i, name in enumerate(names) if bids[i] == best[i] != ABSENT]
        return share

    def _hash_tensors(self, names: list[str]) -> dict[str, int]:
        """With no operation of torch's: each would pass the GIL around, and slow the rest of the start."""
        hashes = {}
        for name in names:
            tensor = self._stored[name].contiguous()
            state = xxh3_64(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            state.update((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
            hashes[name] = state.intdigest() >> 2
        return hashes


def _hash(text: str) -> int:
    return xxh3_64(text.encode()).intdigest() >> 2
