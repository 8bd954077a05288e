"""Headroom: what batch requests give up so that an interactive one that arrives has its first token soon."""

from baton_runtime.scheduler.accounts import Accounts
from baton_runtime.scheduler.batch_builder import BatchBuilder
from baton_runtime.scheduler.pacing import Pacing
from baton_runtime.scheduler.request import Request

# They leave one slot, and one page, in so many free. A preempted request's come back only after its step.
SLOTS_PER_FREE_SLOT, PAGES_PER_FREE_PAGE = 16, 32
# The next step is planned so long before the running one should end, or that part of it if this is more. It
# covers the launch and the estimate's error.
LEAD_SECONDS, LEAD_SHARE = 0.004, 0.2
# Their decodes sit out steps for at most this part of the time, of which so many seconds can be saved up.
PAUSE_SHARE, MAX_SAVED_SECONDS = 0.05, 0.1


class Headroom:
    """None of it applies until a worker has had requests of both classes."""

    def __init__(self, accounts: Accounts, pacing: Pacing) -> None:
        self._accounts, self._pacing = accounts, pacing
        self._paid_until = 0.0  # the time that earns the pauses so far

    def free_slots(self, request: Request, slots: int) -> int:
        """How many of them a waiting request must leave to others."""
        return slots // SLOTS_PER_FREE_SLOT if request.yields and self._pacing.expects_interactive else 0

    def free_pages(self, request: Request, pages: int) -> int:
        return pages // PAGES_PER_FREE_PAGE if request.yields and self._pacing.expects_interactive else 0

    def seconds_before_next(self, running: list[BatchBuilder]) -> float:
        """How long a step runs before the next is planned. An arrival would have to wait for both."""
        if not self._has_batch_work() or not self._pacing.expects_interactive:
            return 0
        if (interactive := self._accounts.of_class(is_batch=False)) and interactive.waiting:
            return 0
        seconds = self._pacing.cost.seconds_of([builder.batch for builder in running])
        return max(0, seconds - max(LEAD_SECONDS, LEAD_SHARE * seconds))

    def may_pause_for(self, head: Request) -> bool:
        """Whether the step that starts this prompt may be without batch decodes, and so be shorter."""
        is_interactive = not (head.share.is_batch or head.is_probe)
        return is_interactive and self._has_batch_work() and self._paid_until <= self._pacing.now

    def paused(self) -> None:
        """It costs one more step, in which the weights are read."""
        earliest = self._pacing.now - MAX_SAVED_SECONDS / PAUSE_SHARE
        self._paid_until = max(self._paid_until, earliest) + self._pacing.cost.least_seconds / PAUSE_SHARE

    def _has_batch_work(self) -> bool:
        batch = self._accounts.of_class(is_batch=True)
        return batch is not None and bool(batch.active)
