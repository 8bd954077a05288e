from queue import SimpleQueue

import torch

from baton_runtime.engine.pool import KVPool
from baton_runtime.kernels.plain import Kernels
from baton_runtime.protocol import Region
from baton_runtime.transfer import staging
from baton_runtime.transfer.local import LocalTransport
from baton_runtime.transfer.transport import TransferError

CPU = torch.device("cpu")


def test_late_bytes_miss_the_slot_and_too_many_failures_ask_for_a_restart(monkeypatch):
    monkeypatch.setattr(staging, "QUARANTINE_BYTES", 3 * staging.SLOT_BYTES["cpu"])
    pool = KVPool((Region("k", (0, 1), (0, 1), 4, "uint8"),), 1, 2, CPU, Kernels())
    restarts, results, abandoned = [], SimpleQueue(), []
    slots = staging.StagingSlots(pool, LocalTransport(CPU), False, lambda: restarts.append(True))
    slots.deliver = lambda callback: callback()

    def fail(offset, into):
        abandoned.append(into)
        raise TransferError("no answer")

    slots.read(fail, 0, 2, 0, results.put)
    assert results.get() == "no answer"
    slots.quarantine(0)
    slots.read(lambda offset, into: into.fill_(7), 0, 2, 0, results.put)
    assert results.get() is None
    abandoned[0].fill_(9)
    slots.unpack(0, [0], 0, 2, lambda: results.put(None))
    results.get()
    assert pool.layers["k"][0][0].unique().tolist() == [7]

    for wanted in ([], [True], [True]):
        slots.quarantine(1)
        assert restarts == wanted
    assert slots.worn_out
