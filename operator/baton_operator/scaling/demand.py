"""How many workers the load needs, as a fraction.

Each figure is one of the load, and stays the same when workers are added. So pods that are still warming
are not asked for twice, and a count can be compared with those of minutes ago.
"""

from dataclasses import dataclass, replace

from baton_operator.names import WORKER_ROLES, WorkerRole
from baton_operator.scaling.history import MEMORY_SECONDS, History, Usage
from baton_operator.scaling.queueing import workers_for
from baton_operator.spec import Spec, seconds

STEADY_SECONDS = 60  # the load that the targets are planned for is the mean of this long
SURGE_SECONDS = 10  # and one that the workers cannot even keep up with is believed after this long
LEAST_SECONDS = 4
LEAD_SECONDS = 90  # a rising load is planned for this far ahead: half the mean's length, and a pod's start
CLEARING_SECONDS = 60  # for a backlog
LATE_SHARE, BARE_LATE_SHARE = 0.005, 0.05  # of the prompts, for `ttft`
BUSIEST = 0.9  # a prefill worker
FULLEST = 0.85  # a decode worker's KV pool, and its `maxRunningRequests`
DEVIATIONS = 2.0
STEP_MARGIN = 0.85  # the mean step may use this much of what `tpot` leaves above an idle worker's step


@dataclass(frozen=True)
class Need:
    workers: float  # with a reserve for chance, and for what comes while a pod starts
    bare: float  # what would just have met the targets
    evidence: str
    unreachable: str | None = None  # a target that an idle worker misses


def measure(spec: Spec, history: History) -> dict[WorkerRole, Need]:
    # Whoever sets a short delay wants the counts to follow closely.
    steady = min(STEADY_SECONDS, max(SURGE_SECONDS, seconds(spec.autoscaling.scale_down_delay)))
    usage, surge = history.usage(steady), history.usage(SURGE_SECONDS)
    if usage.seconds < LEAST_SECONDS:
        return dict.fromkeys(WORKER_ROLES, Need(0, 0, "not measured yet"))
    growth = _growth(history)
    work, prefill = _prefill(spec, history, usage, surge, growth)

    # What the prefill pool may not grow to take, the decode workers compute.
    own = 0 if spec.needs_prefill else max(0, work - BUSIEST * spec.prefill.most)
    if (
        _prefill_share(usage) < BUSIEST
    ):  # and so do they what it has room for and does not get, such as embeddings
        own = max(own, usage.mean("local_prefill_seconds"))
    planned = _decode(spec, history, usage, growth, own, planned=True)
    pressing = _decode(spec, history, surge, _unserved(history, surge), own, planned=False)
    bare = _decode(spec, history, usage, _unserved(history, usage), own, planned=False)
    decode = replace(
        max(planned, pressing, key=lambda need: need.workers), bare=max(bare.workers, pressing.workers)
    )
    if not spec.prefill.most:
        missed = "; ".join(filter(None, [prefill.unreachable, decode.unreachable])) or None
        decode = Need(
            max(prefill.workers, decode.workers),
            max(prefill.bare, decode.bare),
            f"{decode.evidence}; {prefill.evidence}",
            missed,
        )
    return {"prefill": prefill, "decode": decode}


def _growth(history: History) -> float:
    """What the load will be multiplied by soon, if its rise is too large to be chance."""
    span = 2 * STEADY_SECONDS
    late, early = history.usage(span), history.usage(span, ago=span)
    if early.seconds < STEADY_SECONDS or not early.streams or not late.streams:
        return 1
    rate, before = late.streams / late.seconds, early.streams / early.seconds
    chance = (_dispersion(history) * (rate / late.seconds + before / early.seconds)) ** 0.5
    slope = max(0, rate - before - chance) / ((late.seconds + early.seconds) / 2)
    return 1 + min(0.25, float(slope * LEAD_SECONDS / rate))


def _dispersion(history: History) -> float:
    usage = history.usage(MEMORY_SECONDS)
    few = 20  # a handful of requests says little, so as many independent ones are added
    return (usage.unevenness + few) / (usage.requests + few)


def _prefill_share(usage: Usage) -> float:
    """How much of their time the prefill workers were busy. Where there is none, there is no room either."""
    busy = usage.prefill_seconds - usage.local_prefill_seconds + usage.handoff_seconds
    return busy / usage.prefill_workers if usage.prefill_workers else 1


def _turned_away(usage: Usage) -> float:
    """The factor by which 429s hide load. Clients retry, so they are believed only up to a doubling."""
    return 1 + min(1, usage.refused / max(1, usage.streams))


def _unserved(history: History, usage: Usage) -> float:
    """The factor by which more requests want a decode worker than got one."""
    waiting, before = (history.usage(0, ago).mean("waiting") for ago in (0, usage.seconds))
    queue = max(0, waiting - before) + waiting * usage.seconds / CLEARING_SECONDS
    # With long streams few may have begun lately; then the waiting are compared with the running.
    share = min(queue / max(usage.streams, 0.01), waiting / max(1, usage.mean("running")))
    return _turned_away(usage) + min(2, share)


def _prefill(spec: Spec, history: History, usage: Usage, surge: Usage, growth: float) -> tuple[float, Need]:
    """Also returns the workers that the arriving prompts keep busy."""
    ttft, times = seconds(spec.autoscaling.ttft), history.prompt_times
    target = ttft - history.solo_step_seconds
    count = sum(times.values())
    speed = history.usage(MEMORY_SECONDS)
    per_token = speed.prefill_seconds / max(1, speed.prefill_tokens)
    per_prompt = sum(own * n for own, n in times.items()) / count if count else float("inf")

    def backlog(ago: float) -> float:
        """Seconds of work beyond what the target lets wait."""
        then = history.usage(0, ago)
        # A prompt's cached part is not known until its turn, so the tokens alone may overstate the work.
        unstarted = then.mean("running") + then.mean("waiting") - then.mean("stream_seconds")
        queued = min(then.mean("queued_tokens") * per_token, max(1, unstarted) * per_prompt)
        return max(0, queued - ttft * max(1, then.mean("prefill_workers") or then.mean("decode_workers")))

    queued = backlog(0)

    def arriving(usage: Usage) -> float:
        done = usage.prefill_seconds + usage.handoff_seconds
        return max(0, done + queued - backlog(usage.seconds)) / usage.seconds * _turned_away(usage)

    work = arriving(usage) * growth
    dispersion = _dispersion(history)
    planned = max(work / BUSIEST, workers_for(work, times, dispersion, target, LATE_SHARE))
    bare = workers_for(work / growth, times, dispersion, target, BARE_LATE_SHARE)
    pressing = arriving(surge) + queued / CLEARING_SECONDS if queued else 0
    evidence = (
        f"{usage.mean('prefill_tokens'):,.0f} uncached tokens/s at {1 / per_token if per_token else 0:,.0f} "
        f"a worker, {history.usage(0).mean('queued_tokens'):,.0f} queued, {usage.refused:.0f} refused"
    )
    slow = sum(n for own, n in times.items() if own >= target)
    # Two thresholds, so that the condition does not blink.
    history.slow_prompts = slow > max(0.5, count * (0.03 if history.slow_prompts else 0.05))
    missed = f"over 5% of the prompts take longer than ttft, {spec.autoscaling.ttft}, on an idle worker"
    return work, Need(
        max(planned, pressing), max(bare, pressing), evidence, missed if history.slow_prompts else None
    )


def _decode(spec: Spec, history: History, usage: Usage, factor: float, own: float, planned: bool) -> Need:
    """A step costs what it does for one request, `idle`, plus something for each further token.

    Those further costs add up to `work` seconds each second, however many workers share them. So n workers
    take idle / (1 - work / n) for a step. A request stays in proportion to that, and so does its KV.
    """
    tpot, idle = seconds(spec.autoscaling.tpot), history.solo_step_seconds
    missed = None
    if idle >= tpot and usage.stream_steps:
        missed = f"an idle decode worker takes longer for a token than tpot, {spec.autoscaling.tpot}"
    step = usage.stream_seconds / usage.stream_steps if usage.stream_steps else idle
    work = max(0, usage.decode_seconds - usage.decode_steps * idle) / usage.seconds * factor + own
    streams, running = usage.mean("stream_seconds"), usage.mean("running")

    # About this many requests share the workers at the target. The fewer, the more their number varies.
    crowd = usage.mean("stream_steps") * min(tpot, 4 * step)
    swing = 1 + min(0.5, DEVIATIONS / max(1, crowd) ** 0.5) if planned else 1
    work *= swing

    held = max(usage.mean("kv_held"), usage.mean("rows_held"))
    if usage.prefill_workers and _prefill_share(usage) > BUSIEST:
        held *= min(1, streams / max(running, 1e-9))  # the rest wait for prefill, which is that pool's need
    pace = min(1, idle / step) if step else 1
    workers = work + factor * held * pace / (FULLEST if planned else 1)
    if idle < tpot:
        allowed = idle + (STEP_MARGIN if planned else 1) * (tpot - idle)
        # Once each request has a worker to itself, another worker does nothing.
        workers = max(workers, min(work / (1 - idle / allowed), factor * streams + own))
    share = max(1, usage.mean("decode_workers"))
    evidence = (
        f"{running:.0f} requests running, {usage.mean('waiting'):.0f} waiting, {usage.refused:.0f} refused, "
        f"KV {usage.mean('kv_held') / share:.0%} full, {1000 * step:.1f} ms a step and {1000 * idle:.1f} idle"
    )
    return Need(workers, workers, evidence, missed)
