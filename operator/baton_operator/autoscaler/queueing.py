"""A queueing model (G/G/c): how many workers keep prompts from waiting too long."""

import math
from collections.abc import Mapping

# The target is a p95, but the load is only an estimate and pods come late, so the aim is far above it.
LATE_SHARE = 0.004
# A prompt that takes almost all of the target alone would ask for so many workers that nothing waits.
LEAST_PATIENCE = 0.1


def workers_for(work: float, times: Mapping[float, float], dispersion: float, target: float) -> float:
    """`work` is the workers that the prompts keep busy, and `times` counts the prompts by their own seconds.

    `dispersion` is the variance of the arrivals over their mean: 1 if they are independent, more in bursts.
    Prompts that would miss the `target` on an idle worker are work, but no reason for more workers.
    """
    count = sum(times.values())
    patience = [(max(target - own, LEAST_PATIENCE * target), n) for own, n in times.items() if own < target]
    if not work or not patience:
        return work
    mean = sum(own * n for own, n in times.items()) / count
    square = sum(own**2 * n for own, n in times.items()) / count
    lump = max(square / mean + (dispersion - 1) * mean, mean / 10)  # the work that comes at once, in seconds
    peakedness = max(1, (1 + dispersion) / 2)

    def late(workers: float) -> float:
        waits: float = (work / workers) ** (math.sqrt(2 * (workers / peakedness + 1)) - 1)
        decay = 2 * (workers - work) / lump
        return waits * sum(n * math.exp(-decay * seconds) for seconds, n in patience) / count

    low, high = work, 2 * work + 1
    while late(high) > LATE_SHARE:
        low, high = high, 2 * high
    for _ in range(8):
        middle = (low + high) / 2
        low, high = (middle, high) if late(middle) > LATE_SHARE else (low, middle)
    return high
