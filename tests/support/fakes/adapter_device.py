"""The adapter pool of the fake device, which objects if a row's slot holds another adapter than its own."""

from baton_runtime.protocol.block_hash import salt_with_adapter
from baton_runtime.protocol.variants import ADAPTER


def salt_of(request):
    salt = request.cache_salt
    return salt_with_adapter(salt, request.adapter_id) if request.adapter_id else salt


class AdapterDevice:
    def __init__(self, scheduler):
        self._scheduler, self._slots, self._rows, self._sizes = scheduler, {}, {}, {}

    def run(self, batches):
        assert all(batch.new_adapters == batches[0].new_adapters for batch in batches)
        for slot, adapter_id in batches[0].new_adapters:
            assert 1 <= slot <= ADAPTER
            self._slots[slot], self._sizes[slot] = (
                adapter_id,
                self._scheduler.adapters.sizes.get(adapter_id, 0),
            )
            assert sum(self._sizes.values()) <= self._scheduler.limits.adapter_bytes
        for number, (rank, batch) in enumerate(zip(self._scheduler.dp_ranks, batches, strict=True)):
            self._rows |= {(number, row): variant & ADAPTER for row, variant in batch.new_rows}
            wanted = {request.row: request.adapter_id for request in rank.active}
            slots = [self._rows[number, row] for row in batch.rows]
            assert [self._slots.get(slot, "") for slot in slots] == [wanted[row] for row in batch.rows]
            assert batch.adapted == any(slots)

    def audit(self):
        """An adapter is pinned by the requests that have its slot, so by none once all have ended."""
        scheduler, pooled = self._scheduler, self._scheduler.adapters.pooled.values()
        pins = {request: (each.slot, each.id) for each in pooled for request in each.users}
        assert pins == {r: (r.adapter_slot, r.adapter_id) for r in scheduler.requests() if r.adapter_slot}
        assert all(request.adapter_slot for request in scheduler.active() if request.adapter_id)
        assert scheduler.parked.requests or not any(each.is_closed for each in pooled)
