"""Expert placement: which expert each slot of a layer holds. Every rank has equally many slots.

These are pure functions, so ranks that start from the same counts reach the same answer without talking.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

# Evening out the last of a difference would move more weights than it is worth.
EVEN_ENOUGH = 1.02


def balanced_placement(loads: Sequence[int], held: Sequence[int], ranks: int) -> list[int]:
    """Even out the ranks' loads, and change few slots of `held` to do so.

    `loads` has each expert's tokens, which its copies share equally. Every expert keeps at least one slot.
    """
    copies = _copies(loads, len(held), ranks)
    shares = np.array(loads) / np.array(copies)
    slots = _with_copies(copies, shares, held, ranks)
    _swap(slots, shares)
    return [int(expert) for expert in slots.flatten()]


def rank_loads(loads: Sequence[int], held: Sequence[int], ranks: int) -> list[float]:
    copies, each = Counter(held), len(held) // ranks
    shares = [loads[expert] / copies[expert] for expert in held]
    return [math.fsum(shares[rank * each :][:each]) for rank in range(ranks)]


def improved_placement(loads: Sequence[int], held: Sequence[int], ranks: int) -> list[int] | None:
    """A new placement, if it relieves the busiest rank by more than chance could explain."""
    mean, busiest = sum(loads) / ranks, max(rank_loads(loads, held, ranks))
    # A count of n varies by about its square root.
    target = busiest - (EVEN_ENOUGH - 1) * mean - 3 * math.sqrt(mean)
    if target <= mean:
        return None
    better = balanced_placement(loads, held, ranks)
    return better if max(rank_loads(loads, better, ranks)) < target else None


def moves(held: Sequence[int], placement: Sequence[int], ranks: int) -> list[tuple[int, int]]:
    """For each slot that changes, in order: the slot to copy from, and itself.

    A copy on the same rank is preferred, and then one on the rank that has least to send so far.
    """
    each, sent, sources = len(held) // ranks, [0] * ranks, defaultdict(list)
    for slot, expert in enumerate(held):
        sources[expert].append(slot)
    found = []
    for slot, expert in enumerate(placement):
        if expert != held[slot]:
            _, _, source = min((s // each != slot // each, sent[s // each], s) for s in sources[expert])
            sent[source // each] += 1
            found.append((source, slot))
    return found


def _copies(loads: Sequence[int], slots: int, ranks: int) -> list[int]:
    """Each spare slot goes to the expert whose copies carry most, unless it has one for every rank."""
    copies = [1] * len(loads)
    heap = [(False, -float(load), expert) for expert, load in enumerate(loads)]
    heapq.heapify(heap)
    for _ in range(slots - len(loads)):
        expert = heap[0][2]
        copies[expert] += 1
        heapq.heapreplace(heap, (copies[expert] >= ranks, -loads[expert] / copies[expert], expert))
    return copies


def _with_copies(copies: list[int], shares: np.ndarray, held: Sequence[int], ranks: int) -> np.ndarray:
    """`held` as [ranks, slots of each], with the copies that are lacking in place of those that are spare."""
    lacking, slots, each = list(copies), np.array(held).reshape(ranks, -1), len(held) // ranks
    totals, vacant = [0.0] * ranks, []
    for slot, expert in enumerate(held):
        if lacking[expert]:
            lacking[expert] -= 1
            totals[slot // each] += shares[expert]
        else:
            vacant.append(slot)
    for expert in np.argsort(-shares, kind="stable"):
        for _ in range(lacking[expert]):
            slot = min(vacant, key=lambda slot: totals[slot // each])
            vacant.remove(slot)
            slots.flat[slot] = expert
            totals[slot // each] += shares[expert]
    return slots


def _swap(slots: np.ndarray, shares: np.ndarray) -> None:
    """Again and again, make the exchange with the busiest rank that leaves the two ranks lowest."""
    for _ in range(slots.size):
        carried = shares[slots]
        totals = carried.cumsum(1)[:, -1]  # unlike `sum`, this adds in one order on every kind of processor
        busiest = int(totals.argmax())
        if totals[busiest] * len(totals) <= EVEN_ENOUGH * math.fsum(totals):
            return
        given = carried[busiest][:, None, None] - carried  # [its slot, the other rank, that rank's slot]
        worse = np.maximum(totals[busiest] - given, totals[:, None] + given)
        mine, other, theirs = np.unravel_index(worse.argmin(), worse.shape)
        if worse[mine, other, theirs] >= totals[busiest] * (1 - 1e-9):
            return
        slots[busiest, mine], slots[other, theirs] = slots[other, theirs], slots[busiest, mine]
