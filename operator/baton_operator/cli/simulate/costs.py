"""The cost model of a step: a formula with four parameters, fitted to measured steps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

HARDWARE = "Llama 3 8B in bfloat16 on one H200"
# These and the steps are from docs/reference/performance.md. The short handoff is from the `single` workload.
TOKEN_BYTES = 128 << 10
KV_TOKENS = int(120.3 * 2**30) // TOKEN_BYTES
_HANDOFFS = (1024, 0.035 - 0.029), (8192, 0.244 - 0.217)  # what the `local` transport adds to a first token
# These two are assumed, and not measured: 20 GB/s over PCIe, and 3 GB/s over TCP.
HOST_TOKENS_PER_SECOND, STORE_TOKENS_PER_SECOND = 150_000, 23_000


class StepWork(NamedTuple):
    tokens: float  # that go through the weights
    context: float  # tokens of KV that the decoding requests read
    pairs: float  # of a prompt token and one that it attends to


def pairs(start: int, end: int) -> float:
    return (end - start) * (start + end) / 2


MEASURED_STEPS = (
    (StepWork(1, 1152, 0), 4.22e-3),
    (StepWork(8, 8 * 1152, 0), 4.81e-3),
    (StepWork(64, 64 * 1152, 0), 7.24e-3),
    (StepWork(256, 256 * 256, 0), 9.04e-3),
    (StepWork(128, 0, pairs(0, 128)), 5.5e-3),
    (StepWork(1024, 0, pairs(0, 1024)), 22.9e-3),
    (StepWork(8192, 0, 8 * pairs(0, 1024)), 182e-3),
    (StepWork(8192, 0, pairs(0, 8192)), 206e-3),
)


class StepCosts(NamedTuple):
    """Seconds. The weights are read while they are multiplied, so the larger of those two terms rules."""

    weights: float
    token: float
    context_token: float
    pair: float

    def step(self, tokens: float, context: float, pairs: float) -> float:
        dense = math.hypot(self.weights, self.token * tokens)
        return dense + self.context_token * context + self.pair * pairs


def handoff_seconds(tokens: int) -> float:
    (short, least), (long, most) = _HANDOFFS
    return least + (most - least) * (tokens - short) / (long - short)


def errors(costs: StepCosts, steps: Sequence[tuple[StepWork, float]] = MEASURED_STEPS) -> list[float]:
    """Relative to the measured times."""
    return [costs.step(*work) / seconds - 1 for work, seconds in steps]


def fit(steps: Sequence[tuple[StepWork, float]] = MEASURED_STEPS) -> StepCosts:
    """Least squares of the relative errors, by Gauss-Newton on the logarithms, which keeps all positive."""

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.array(errors(StepCosts(*np.exp(logs)), steps))

    logs, nudge = np.log([1e-2, 1e-5, 1e-8, 1e-9]), 1e-6
    for _ in range(60):
        now = residuals(logs)
        slopes = np.stack([(residuals(logs + nudge * axis) - now) / nudge for axis in np.eye(4)], axis=1)
        logs -= np.clip(np.linalg.lstsq(slopes, now, rcond=None)[0], -0.5, 0.5)
    # Rounded, so that a simulation does not depend on the last digits of a linear algebra library.
    return StepCosts(*(float(f"{value:.4g}") for value in np.exp(logs)))
