"""The cost model's error, on measured workloads that played no part in its fit."""

from typing import NamedTuple

from baton_operator.cli.simulate.caches import SimulatedCache, SimulatedStore
from baton_operator.cli.simulate.costs import MEASURED_STEPS, StepCosts, errors, fit
from baton_operator.cli.simulate.workers import SimulatedRequest, SimulatedWorker
from baton_runtime.options import EngineOptions
from baton_runtime.tools.bench.traces import TraceRequest


class MeasuredWorkload(NamedTuple):
    streams: int
    requests: int
    prompt: int
    output: int
    tokens_per_second: float  # of output; of input where the output is one token


# From docs/reference/performance.md: closed loops through HTTP, against one worker.
MEASURED_WORKLOADS = {
    "single": MeasuredWorkload(1, 3, 1024, 256, 232),
    "chat": MeasuredWorkload(64, 192, 1024, 256, 4984),
    "wide": MeasuredWorkload(256, 512, 128, 256, 20017),
    "prefill": MeasuredWorkload(8, 24, 8192, 1, 38654),
}


def left_out_errors() -> list[float]:
    """Each step's error when the others alone are fitted."""
    steps = MEASURED_STEPS
    return [errors(fit(steps[:n] + steps[n + 1 :]), [step])[0] for n, step in enumerate(steps)]


def throughput_errors(costs: StepCosts) -> dict[str, float]:
    return {name: _throughput(costs, w) / w.tokens_per_second - 1 for name, w in MEASURED_WORKLOADS.items()}


def _throughput(costs: StepCosts, workload: MeasuredWorkload) -> float:
    ends: list[float] = []
    options, cache = EngineOptions.model_validate({}), SimulatedCache(0, SimulatedStore(0))
    worker = SimulatedWorker("", "decode", options, costs, cache, lambda _, at: ends.append(at))
    now, sent = 0.0, 0
    while len(ends) < workload.requests:
        while sent < min(workload.requests, len(ends) + workload.streams):
            sent += 1
            worker.accept(SimulatedRequest(sent, TraceRequest(now, workload.prompt, workload.output), worker))
        while job := worker.admit():
            worker.compute(job, now)
        now += 0.005
        worker.advance(now)
    return workload.requests * (workload.output if workload.output > 1 else workload.prompt) / ends[-1]
