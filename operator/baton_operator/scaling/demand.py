"""How many workers the measured load needs, as a fraction, whatever number is running."""

from dataclasses import dataclass

from baton_operator.names import WorkerRole
from baton_operator.scaling.history import History
from baton_operator.spec import Spec, seconds

FULLEST = 0.8


@dataclass(frozen=True)
class Need:
    workers: float
    evidence: str
    unreachable: str | None = None  # a target that an idle worker misses


def measure(spec: Spec, history: History) -> dict[WorkerRole, Need]:
    usage = history.usage(min(30, max(5, seconds(spec.autoscaling.scale_down_delay))))
    span = max(usage.seconds, 2)
    prompts = usage.prefill_seconds / span
    held = max(usage.kv_held, usage.rows_held) / span
    return {
        "prefill": Need(prompts / FULLEST, f"prompts keep {prompts:.1f} workers busy"),
        "decode": Need(held / FULLEST, f"requests fill {held:.1f} workers"),
    }
