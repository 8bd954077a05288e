"""The replay of a trace through a simulated router and pods, under one scaling policy."""

import math
import random
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import add
from typing import NamedTuple

from baton_operator.api.names import WORKER_ROLES, WorkerRole
from baton_operator.api.spec import Spec, seconds
from baton_operator.autoscaler import RoleState
from baton_operator.autoscaler.decision import Counts
from baton_operator.cli.simulate.caches import TierTokens, cache_of, store_of
from baton_operator.cli.simulate.costs import (
    HOST_TOKENS_PER_SECOND,
    STORE_TOKENS_PER_SECOND,
    StepCosts,
    handoff_seconds,
)
from baton_operator.cli.simulate.workers import (
    NOTHING_CACHED,
    TICK_SECONDS,
    SimulatedRequest,
    SimulatedWorker,
)
from baton_runtime.load import RouterReport
from baton_runtime.tools.bench.traces import TraceRequest

# Copies of the runtime's routing constants. A test keeps them equal.
PENDING_TOKEN_COST = 0.1
REQUEST_COST = 256
OVERLOADED_SECONDS = 2.0
MIN_HANDOFF_TOKENS = 128
LEAST_HOST_COST, LEAST_STORE_COST = 0.02, 0.25

Policy = Callable[[float, Mapping[WorkerRole, RoleState], Callable[[], RouterReport]], Counts]
POLICY_TICKS = 8  # a policy is asked every 2 s, and at once when a request is held


class Scenario(NamedTuple):
    spec: Spec
    requests: Sequence[TraceRequest]
    costs: StepCosts
    pod_start: float

    @property
    def seconds(self) -> float:
        return self.requests[-1].at + TICK_SECONDS


@dataclass
class ReplayOutcome:
    requests: int
    late_first: int = 0  # over `ttft`
    slow: int = 0  # over `tpot`
    refused: int = 0
    missed_at: list[float] = field(default_factory=list)  # when each request came that was any of those
    gpu_seconds: float = 0
    cached: TierTokens = NOTHING_CACHED  # of all prompts
    pods: list[tuple[float, int, int]] = field(default_factory=list)  # from when, prefill, decode

    @property
    def attainment(self) -> float:
        return 1 - len(self.missed_at) / self.requests


def replay(scenario: Scenario, policy: Policy, initial: Counts, give_up: float = math.inf) -> ReplayOutcome:
    """`initial` workers are ready at the start. It stops early once more than `give_up` have missed."""
    return _SimulatedCluster(scenario, initial).run(policy, give_up)


class _SimulatedCluster:
    def __init__(self, scenario: Scenario, initial: Counts) -> None:
        self._scenario, self._spec = scenario, scenario.spec
        self._ttft, self._tpot = seconds(self._spec.autoscaling.ttft), seconds(self._spec.autoscaling.tpot)
        self._needs_prefill = self._spec.needs_prefill
        self._overload_tokens = OVERLOADED_SECONDS / scenario.costs.token
        self._host_worth = 1 - max(LEAST_HOST_COST, 1 / (scenario.costs.token * HOST_TOKENS_PER_SECOND))
        self._store_worth = max(
            0, 1 - max(LEAST_STORE_COST, 1 / (scenario.costs.token * STORE_TOKENS_PER_SECOND))
        )
        self._store = store_of(self._spec)
        self._outcome = ReplayOutcome(len(scenario.requests))
        self._random = random.Random(0).random
        self._pods: list[SimulatedWorker] = []  # oldest first
        self._ready: dict[WorkerRole, list[SimulatedWorker]] = {}
        self._held: deque[TraceRequest] = deque()
        self._made = self._arrived = self._jobs = 0
        self._desired = initial
        self._reconcile(-scenario.pod_start)

    def run(self, policy: Policy, give_up: float) -> ReplayOutcome:
        requests, outcome, end = self._scenario.requests, self._outcome, self._scenario.seconds
        tick = 0
        while (now := tick * TICK_SECONDS) < end or self._held or any(pod.requests for pod in self._pods):
            if len(outcome.missed_at) > give_up:
                break
            if tick % POLICY_TICKS == 0 or self._held:
                self._desired = policy(now, self._role_states(now), lambda: self._report(now))
                self._reconcile(now)
            until = now + TICK_SECONDS
            while self._arrived < len(requests) and requests[self._arrived].at < until:
                self._held.append(requests[self._arrived])
                self._arrived += 1
            self._serve(now)
            for role in WORKER_ROLES:  # prefill first, since decode goes on from its results
                for pod in self._pods:
                    if pod.role == role and pod.ready_at <= now:
                        pod.advance(until)
            if now < end:
                outcome.gpu_seconds += TICK_SECONDS * sum(outcome.pods[-1][1:])
            tick += 1
        return outcome

    def _role_states(self, now: float) -> dict[WorkerRole, RoleState]:
        states = {}
        for role in WORKER_ROLES:
            pods = [pod for pod in self._pods if pod.role == role]
            starts = [pod.ready_at for pod in pods if pod.stopping_since is None]
            ready, pending = sum(at <= now for at in starts), starts.count(math.inf)
            warming = len(starts) - ready - pending
            states[role] = RoleState(self._desired[role], 1, ready, warming, pending, len(pods) - len(starts))
        return states

    def _report(self, now: float) -> RouterReport:
        workers = [pod.report(now) for pod in self._pods if pod.ready_at <= now]
        in_flight = len(self._held) + sum(pod.requests for pod in self._pods if pod.role == "decode")
        return RouterReport(
            "", len(self._held), in_flight, self._arrived, self._outcome.refused, workers=workers
        )

    def _reconcile(self, now: float) -> None:
        """A pod holds its GPU from when one is free until it has drained. The youngest goes first."""
        for role in WORKER_ROLES:
            live = [pod for pod in self._pods if pod.role == role and pod.stopping_since is None]
            for pod in live[self._desired[role] :]:
                pod.stopping_since = now
            for _ in range(self._desired[role] - len(live)):
                self._made += 1
                done = self._computed if role == "prefill" else self._finished
                options, cache = (
                    self._spec.engine_of(role),
                    cache_of(self._spec, role, self._store),
                )
                self._pods.append(
                    SimulatedWorker(f"{role}-{self._made}", role, options, self._scenario.costs, cache, done)
                )
        self._pods = [pod for pod in self._pods if pod.stopping_since is None or pod.requests]
        budget = self._spec.autoscaling.max_gpus
        for pod in self._pods[:budget]:
            pod.ready_at = min(pod.ready_at, now + self._scenario.pod_start)
        scheduled = [pod.role for pod in self._pods[:budget]]
        counts = scheduled.count("prefill"), scheduled.count("decode")
        if not self._outcome.pods or self._outcome.pods[-1][1:] != counts:
            self._outcome.pods.append((max(0, now), *counts))
        serving = [pod for pod in self._pods if pod.ready_at <= now and pod.stopping_since is None]
        self._ready = {role: [pod for pod in serving if pod.role == role] for role in WORKER_ROLES}

    def _serve(self, now: float) -> None:
        decodes = self._ready["decode"]
        if self._needs_prefill and not self._ready["prefill"]:
            decodes = []
        else:
            for pod in self._pods:
                if pod.waiting:
                    self._admit(pod, now)
        while self._held and decodes:
            request = self._held.popleft()
            available = [pod for pod in decodes if pod.requests < pod.max_requests]
            if not available:
                self._outcome.refused += 1
                self._outcome.missed_at.append(request.at)
                continue
            owner = self._choose(available, request)
            self._jobs += 1
            owner.accept(SimulatedRequest(self._jobs, request, owner))
            self._admit(owner, max(now, request.at))

    def _admit(self, owner: SimulatedWorker, now: float) -> None:
        while job := owner.admit():
            request, prefills = job.request, self._ready["prefill"]
            free = [pod for pod in prefills if pod.pending_tokens <= self._overload_tokens]
            missing = request.prompt_tokens - (sum(owner.cache.find(request)) if request.blocks else 0)
            hands_off = self._needs_prefill or (free and missing > MIN_HANDOFF_TOKENS)
            found = (self._choose(free or prefills, request) if hands_off else owner).compute(job, now)
            if any(found):
                self._outcome.cached = TierTokens(*map(add, self._outcome.cached, found))

    def _choose(self, pods: list[SimulatedWorker], request: TraceRequest) -> SimulatedWorker:
        best, least = pods[0], math.inf
        if len(pods) > 1:
            noise = REQUEST_COST + PENDING_TOKEN_COST * request.prompt_tokens
            for pod in pods:
                cost = REQUEST_COST * pod.requests + PENDING_TOKEN_COST * pod.pending_tokens
                cost += noise * self._random() - (self._cache_value(pod, request) if request.blocks else 0)
                if cost < least:
                    best, least = pod, cost
        return best

    def _cache_value(self, pod: SimulatedWorker, request: TraceRequest) -> float:
        device, host, store = pod.cache.find(request)
        return device + self._host_worth * host + self._store_worth * store

    def _computed(self, job: SimulatedRequest, at: float) -> None:
        job.owner.receive(job, at + handoff_seconds(job.request.prompt_tokens))

    def _finished(self, job: SimulatedRequest, at: float) -> None:
        request, outcome = job.request, self._outcome
        late = job.first_token_at - request.at > self._ttft
        slow = at - job.first_token_at > self._tpot * (request.output_tokens - 1) + 1e-9
        outcome.late_first += late
        outcome.slow += slow
        if late or slow:
            outcome.missed_at.append(request.at)
