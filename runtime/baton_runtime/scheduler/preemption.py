"""Making room for the queue's head, by preempting batch requests or those of a heavier user."""

from baton_runtime.scheduler.accounts import CLASS, CLIENT, GROUP
from baton_runtime.scheduler.dp_rank import DPRank
from baton_runtime.scheduler.request import Request, RequestStatus
from baton_runtime.scheduler.victims import (
    claims_of,
    has_rivals,
    in_order_of_leaving,
    in_slots,
    in_tokens,
    victim_among,
)
from baton_runtime.scheduler.waiting_queue import WaitingQueue

RETRY_CALLS = 16  # a search reads every active request, so one that found nothing is not repeated at once
MAX_SLOTS_AT_ONCE = 8  # that batch requests give up. More would lie idle while the prompts take turns.


class Preemptor:
    def __init__(self, ranks: list[DPRank], waiting: WaitingQueue) -> None:
        self._ranks, self._waiting = ranks, waiting
        self._searched_for: Request | None = None
        self._calls_to_skip = 0

    def make_room(self, head: Request) -> list[Request]:
        """Returns the victims that a connector is loading. The room is reserved for `head`."""
        if head is self._searched_for and self._calls_to_skip:
            self._calls_to_skip -= 1
            return []
        ranks, waiting = self._ranks, self._waiting
        if head is waiting.reserved and any(rank.leaving for rank in ranks):
            return []
        # A new head is looked at twice: the running requests may grow into the room that it had at first.
        self._searched_for, self._calls_to_skip = head, RETRY_CALLS if head is self._searched_for else 0
        accounts = head.flow.accounts
        if accounts[CLIENT].waiting < len(waiting) or accounts[GROUP].active:
            head.flow.charge_client()  # it may be first only because its answers are not yet charged
            if (first := waiting.peek()) and first is not head:
                head = self._searched_for = first
        if not (head is waiting.reserved or has_rivals(head)) or any(r.plan_admission(head) for r in ranks):
            return []
        if any(rank.leaving and not rank.free_rows for rank in ranks):  # a slot is on its way
            self._calls_to_skip = 0
            return []
        has_slot = any(rank.has_slot_for(head) for rank in ranks)
        may_preempt = head.may_preempt or head.keeps_pages
        victims = [] if not may_preempt else self._for_pages(head) if has_slot else self._for_slot(head)
        if not victims:
            if head is waiting.reserved:  # they may come back, so it must not try again
                waiting.reserved, head.may_preempt = None, False
            return []
        waiting.reserved, self._calls_to_skip = head, 0
        loading = [victim for victim in victims if victim.status is RequestStatus.LOADING]
        for victim in victims:
            ranks[victim.dp_rank].preempt(victim)
        return loading

    def _for_slot(self, head: Request) -> list[Request]:
        for candidates, level in claims_of(head, in_slots):
            takes_from_batch = level == CLASS and not head.share.is_batch
            count = min(head.flow.accounts[CLASS].waiting, MAX_SLOTS_AT_ONCE) if takes_from_batch else 1
            victims: list[Request] = []
            while candidates and len(victims) < count:
                victims.append(victim_among(candidates, in_slots))
                candidates.remove(victims[-1])
            if victims:
                return victims
        return []

    def _for_pages(self, head: Request) -> list[Request]:
        """On one DP rank, and only if their pages are enough."""
        for claim in claims_of(head, in_tokens):
            for number, rank in enumerate(self._ranks):
                candidates = [request for request in claim.candidates if request.dp_rank == number]
                missing = rank.pages_short_for(head) if candidates and rank.has_slot_for(head) else 0
                victims = in_order_of_leaving(candidates) if missing > 0 else []
                for count, victim in enumerate(victims, 1):
                    missing -= rank.room_from(victim, head)
                    if missing <= 0:
                        return victims[:count]
        return []
