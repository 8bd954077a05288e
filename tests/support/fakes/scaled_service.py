"""A service under the scaling function, with load reports that are written by hand."""

import itertools

from msgspec.structs import replace

from baton_operator.api.resource import parse_section
from baton_operator.api.spec import Spec
from baton_operator.autoscaler import LoadHistory, RoleState, decide
from baton_runtime.load import RouterReport, TierLoad, WorkerLoad, WorkerReport, bin_of

ROLES = ("prefill", "decode")
RANGE = {"minReplicas": 1, "maxReplicas": 16}
SLEEPY = {"minReplicas": 0, "maxReplicas": 4}
IDLE_STEP = 0.005


class Service:
    """Workers that share a given load evenly. Unless `stuck`, a pod is ready as soon as it is asked for."""

    def __init__(self, counts=(1, 1), **spec):
        self.spec = parse_section(Spec, {"model": "a/b", "prefill": RANGE, "decode": RANGE} | spec)
        self.desired = dict(zip(ROLES, counts, strict=True))
        self.history, self.now, self.router = LoadHistory(), 1000.0, RouterReport("router")
        self.workers = {role: [] for role in ROLES}
        self.changes, self.limit, self.reserve, self.stuck = [], None, "", None
        self._names = itertools.count()

    @property
    def counts(self):
        return self.desired["prefill"], self.desired["decode"]

    @property
    def reasons(self):
        return [change.reason for change in self.changes]

    def run(
        self, seconds, *, view=lambda report: [report], complete=True, held=0, refused=0, rate=10, **load
    ):
        for _ in range(seconds):
            self.now += 1
            for role, workers in self.workers.items():
                del workers[self.desired[role] :]
                while len(workers) < self.desired[role] and not self.stuck:
                    name = str(next(self._names))
                    workers.append(
                        WorkerReport(name, name, role, "f", True, 1000, 16, 1000, WorkerLoad(), None, 100)
                    )
            self._work(rate, **load)
            self.router = replace(
                self.router,
                held=held,
                requests=self.router.requests + rate + refused,
                refused=self.router.refused + refused,
                workers=[*self.workers["prefill"], *self.workers["decode"]],
            )
            states = {}
            for role, workers in self.workers.items():
                missing = {self.stuck: self.desired[role] - len(workers)} if self.stuck else {}
                states[role] = RoleState(self.desired[role], 1, len(workers), **missing)
            decision = decide(self.spec, states, view(self.router), self.history, self.now, complete=complete)
            assert bool(decision.change) == (decision.desired != self.desired)
            self.changes += filter(None, [decision.change])
            self.desired, self.limit, self.reserve = decision.desired, decision.limit, decision.reserve
        return self.counts

    def _work(
        self,
        rate,
        prompts=0.0,
        local=0.0,
        kv=0.0,
        states=0.0,
        step=IDLE_STEP,
        prompt_seconds=0.01,
        batch=20,
        loading=None,
    ):
        """`prompts` and `local` are workers' worth of prefill on each role, and the next two whole pools.

        `loading` is a role, a tier, and how many loads from that tier are under way at a time.
        """
        for role, workers in self.workers.items():
            for index, worker in enumerate(workers):
                old, busy = worker.load, min(1, (prompts if role == "prefill" else local) / len(workers))
                times = dict(old.prompt_times)
                times[bin_of(prompt_seconds)] = times.get(bin_of(prompt_seconds), 0) + round(
                    busy / prompt_seconds
                )
                load = replace(
                    old,
                    uptime=old.uptime + 1,
                    prefill_seconds=old.prefill_seconds + busy,
                    prefill_tokens=old.prefill_tokens + round(40_000 * busy),
                    prompt_times=times,
                )
                if loading and role == loading[0]:
                    _, tier, loads = loading
                    total = (getattr(old, tier) or TierLoad()).loaded_tokens + 200_000 * loads / len(workers)
                    load = replace(load, **{tier: TierLoad(loaded_tokens=total, tokens_per_second=200_000)})
                if role == "decode":
                    streams = batch * bool(rate)
                    load = replace(
                        load,
                        running=streams,
                        pages_in_use=round(1000 * min(1, kv / len(workers))),
                        states_in_use=round(100 * min(1, states / len(workers))),
                        streams=old.streams + rate / len(workers),
                        decode_seconds=old.decode_seconds + bool(rate) * (1 - busy),
                        decode_steps=old.decode_steps + bool(rate) * (1 - busy) / step,
                        stream_seconds=old.stream_seconds + streams,
                        stream_steps=old.stream_steps + streams * (1 - busy) / step,
                        solo_step_seconds=IDLE_STEP,
                    )
                workers[index] = replace(worker, load=load)


def as_batch(report, part=1.0):
    """With a long queue of batch requests, and that part of all other figures theirs too."""
    figures = ("running", "pages_in_use", "prefill_tokens", "streams")

    def marked(load):
        load = replace(load, waiting=500, pending_tokens=10**7)
        batch = {f"batch_{name}": part * getattr(load, name) for name in figures}
        return replace(load, batch_waiting=500, batch_pending_tokens=10**7, **batch)

    workers = [replace(worker, load=marked(worker.load)) for worker in report.workers]
    return [replace(report, batch_requests=part * report.requests, workers=workers)]
