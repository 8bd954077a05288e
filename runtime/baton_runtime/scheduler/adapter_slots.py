"""The scheduler's account of the pool of LoRA adapters on the device: slots, bytes, pins and LRU order."""

from dataclasses import dataclass, field

from baton_runtime.protocol.variants import ADAPTER
from baton_runtime.scheduler.request import Request

SLOTS = range(1, ADAPTER + 1)


@dataclass(slots=True, eq=False)
class PooledAdapter:
    id: str
    slot: int
    size: int
    users: dict[Request, None] = field(default_factory=dict)  # they pin it
    is_closed: bool = False  # it gets no new users, because another adapter waits for its room
    closed_at: int = 0  # in `AdapterSlots.steps`
    has_turn: bool = False  # batch requests have waited for it, so it is not taken from them


class AdapterSlots:
    """One for a whole replica. The ranks place the adapters themselves, so any that fit in sum will do."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity  # in bytes
        self.sizes: dict[str, int] = {}  # of the adapters that every rank can copy into the pool, by id
        self.pooled: dict[str, PooledAdapter] = {}  # the least recently used first
        self.loads = self.evictions = 0
        self.steps = 0  # that were planned while the pool had an adapter
        self.unsent_bytes = 0  # that the next step is to copy
        self.is_changed = False  # since the last step
        self._on_device: dict[int, str] = {}

    @property
    def free_bytes(self) -> int:
        return self.capacity - sum(each.size for each in self.pooled.values())

    @property
    def free_slots(self) -> int:
        return len(SLOTS) - len(self.pooled)

    @property
    def bytes_in_use(self) -> int:
        return sum(each.size for each in self.pooled.values() if each.users)

    def lacks(self, adapter_id: str) -> bool:
        return bool(adapter_id) and adapter_id not in self.sizes

    def load(self, adapter_id: str) -> PooledAdapter | None:
        """Evicts what it must. Changes nothing, and returns None, if pinned adapters leave too little."""
        size, victims = self.sizes[adapter_id], list[PooledAdapter]()
        missing, idle = size - self.free_bytes, (each for each in self.pooled.values() if not each.users)
        while missing > 0 or not (victims or self.free_slots):
            if not (victim := next(idle, None)):
                return None
            victims.append(victim)
            missing -= victim.size
        for victim in victims:
            del self.pooled[victim.id]
        taken = {each.slot for each in self.pooled.values()}
        slot = next(slot for slot in SLOTS if slot not in taken)
        self.pooled[adapter_id] = adapter = PooledAdapter(adapter_id, slot, size)
        self.loads, self.evictions = self.loads + 1, self.evictions + len(victims)
        self.unsent_bytes, self.is_changed = self.unsent_bytes + size, True
        return adapter

    def forget(self, adapter_id: str) -> None:
        """No request may have it. No later step will name it."""
        del self.sizes[adapter_id]
        if self.pooled.pop(adapter_id, None):
            self.is_changed = True

    def pin(self, request: Request) -> None:
        adapter = self.pooled[request.adapter_id]
        adapter.users[request], request.adapter_slot = None, adapter.slot

    def unpin(self, request: Request) -> None:
        self.pooled[request.adapter_id] = adapter = self.pooled.pop(request.adapter_id)
        del adapter.users[request]
        request.adapter_slot, adapter.has_turn = 0, adapter.has_turn and bool(adapter.users)

    def take_changes(self) -> list[tuple[int, str]]:
        """As `ScheduledBatch.new_adapters`. Slots are emptied first, so the pool never overflows."""
        before, self._on_device = self._on_device, {each.slot: each.id for each in self.pooled.values()}
        self.unsent_bytes, self.is_changed = 0, False
        emptied = [(slot, "") for slot, held in before.items() if self._on_device.get(slot) != held]
        return emptied + [(slot, held) for slot, held in self._on_device.items() if before.get(slot) != held]
