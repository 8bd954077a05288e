"""The demand model: how many workers the load needs, as a fraction.

Each figure is one of the load, and stays about the same when workers are added. So pods that are still
warming are not asked for twice, and a need can be compared with those of minutes ago.
"""

import math
from dataclasses import dataclass

from baton_operator.api.names import WORKER_ROLES, WorkerRole
from baton_operator.api.spec import Spec, seconds
from baton_operator.autoscaler.history import MEMORY_SECONDS, LoadHistory, LoadSums
from baton_operator.autoscaler.queueing import workers_for

STEADY_SECONDS = 60  # the load that the targets are planned for is the mean of this long
SURGE_SECONDS = 10  # an overload counts after this long
LEAST_SECONDS = 4
LEAD_SECONDS = 90  # a rising load is planned for this far ahead: half the mean's length, and a pod's start
CLEARING_SECONDS = 60  # for a backlog
CALM_WAIT = 0.25  # of `ttft`. A longer queue is a backlog: a pod must be asked for before requests are late.

LOADING_SHARE = 0.25  # of `ttft`

BUSIEST = 0.95  # a prefill worker, however lax `ttft` is, or the copies from any worker's host memory
FULLEST = 0.85  # a decode worker's KV pool, and its `maxRunningRequests`
DEVIATIONS = 1.5  # the decode workers' headroom, in standard deviations of the number of streams
STEP_MARGIN = 0.85  # the mean step may use this much of what `tpot` leaves above an idle worker's step


@dataclass(frozen=True)
class WorkerDemand:
    workers: float
    evidence: str
    unreachable: str | None = None  # a target that an idle worker misses


def measure(spec: Spec, history: LoadHistory, growth: float = 1) -> dict[WorkerRole, WorkerDemand]:
    """For `growth` times the present load."""
    # Whoever sets a short delay wants the counts to follow closely.
    steady = min(STEADY_SECONDS, max(SURGE_SECONDS, seconds(spec.autoscaling.scale_down_delay)))
    usage, surge = history.usage(steady), history.usage(SURGE_SECONDS)
    if usage.seconds < LEAST_SECONDS:
        return dict.fromkeys(WORKER_ROLES, WorkerDemand(0, "not measured yet"))
    work, prefill = _prefill(spec, history, usage, surge, growth)

    # Prompt work also counts as decode load where it exceeds the prefill role's maximum, and where it is
    # never sent to that role, as for embeddings.
    own = 0 if spec.needs_prefill else max(0, work - BUSIEST * spec.prefill.upper_bound)
    own = max(own, usage.mean("unsent_prefill_seconds"))
    planned = _decode(spec, history, usage, growth, own, reserve=True)
    pressing = _decode(spec, history, surge, _unserved(history, surge), own, reserve=False)
    decode = max(planned, pressing, key=lambda need: need.workers)
    if not spec.prefill.upper_bound:
        missed = "; ".join(filter(None, [prefill.unreachable, decode.unreachable])) or None
        decode = WorkerDemand(
            max(prefill.workers, decode.workers), f"{decode.evidence}; {prefill.evidence}", missed
        )
    return {"prefill": prefill, "decode": decode}


def momentary(spec: Spec, history: LoadHistory) -> dict[WorkerRole, float]:
    """The workers that would meet the targets if requests went on coming as in the last seconds.

    Each is the lesser of two estimates. What the workers measure includes backlogs, and prompts that are too
    long for `ttft`. The requests' rate times their usual cost is too high if the new ones are small.
    """
    past, surge = history.usage(MEMORY_SECONDS), history.usage(SURGE_SECONDS)
    times, target = history.prompt_times, seconds(spec.autoscaling.ttft) - history.solo_step_seconds
    in_time = {own: n for own, n in times.items() if own < target}
    cost = sum(own * n for own, n in in_time.items()) / sum(times.values()) if in_time else 0
    work = min(cost * _offered(surge), _prefill(spec, history, surge, surge, 1)[0])
    prefill = max(work / BUSIEST, workers_for(work, in_time, 1, target))

    # A decode worker holds the requests of as long as a stream lasts, so shorter bursts even out.
    lately = history.usage(max(SURGE_SECONDS, past.stream_seconds / max(1, past.streams)))
    growth = _offered(lately) / _offered(past) if _offered(past) else 0
    usual = growth * _decode(spec, history, past, 1, 0, reserve=False).workers
    own = 0 if spec.needs_prefill else max(0, work - BUSIEST * spec.prefill.upper_bound)
    measured = _decode(spec, history, surge, _unserved(history, surge), own, reserve=True).workers
    decode = min(usual / STEP_MARGIN + own, measured)
    return {"prefill": prefill, "decode": decode if spec.prefill.upper_bound else max(prefill, decode)}


def _offered(usage: LoadSums) -> float:
    """Requests a second, without the retries of refused ones."""
    return min(usage.mean("requests"), 2 * max(0, usage.mean("requests") - usage.mean("refused")))


def trend(history: LoadHistory, now: float) -> float:
    """The share by which the load will soon have changed, as far as that is more than chance."""
    span = 2 * STEADY_SECONDS
    late, early = history.usage(span), history.usage(span, ago=span)
    if early.seconds < STEADY_SECONDS or not early.streams or not late.streams:
        return 0
    rate, before = late.mean("streams"), early.mean("streams")
    chance = math.sqrt(_dispersion(history) * (rate / late.seconds + before / early.seconds))
    change = math.copysign(max(0, abs(rate - before) - chance), rate - before)
    most = 0 if now - history.reserve.jumped_at < 2 * span else 0.25  # a jump is not expected to go on
    return min(most, change / rate * LEAD_SECONDS / ((late.seconds + early.seconds) / 2))


def _dispersion(history: LoadHistory) -> float:
    usage = history.usage(MEMORY_SECONDS)
    few = 20  # a handful of requests says little, so as many independent ones are added
    return (usage.unevenness + few) / (usage.requests + few)


def _refusal_factor(usage: LoadSums) -> float:
    """The factor by which 429s hide load. Clients retry, so it is capped at 2."""
    return 1 + min(1, usage.refused / max(1, usage.streams))


def _unserved(history: LoadHistory, usage: LoadSums) -> float:
    """The factor by which more requests want a decode worker than got one."""
    waiting, before = (history.usage(0, ago).mean("waiting") for ago in (0, usage.seconds))
    queue = max(0, waiting - before) + waiting * usage.seconds / CLEARING_SECONDS
    # With long streams few may have begun lately; then the waiting are compared with the running.
    share = min(queue / max(usage.streams, 0.01), waiting / max(1, usage.mean("running")))
    return _refusal_factor(usage) + min(2, share)


def _prefill(
    spec: Spec, history: LoadHistory, usage: LoadSums, surge: LoadSums, growth: float
) -> tuple[float, WorkerDemand]:
    """Also returns the workers that the arriving prompts keep busy."""
    ttft, times = seconds(spec.autoscaling.ttft), history.prompt_times
    past = history.usage(MEMORY_SECONDS)
    # Loading leaves less time for a queue. Only so much counts, since more workers do not make it quicker.
    loading = min(past.loading_seconds / max(1, past.streams), LOADING_SHARE * ttft)
    target = ttft - history.solo_step_seconds - loading
    count = sum(times.values())
    slow = sum(n for own, n in times.items() if own >= target)
    busy = past.remote_prefill_seconds + past.local_prefill_seconds
    rate = past.prefill_tokens / busy if busy > 0 else 0
    uncached = past.prefill_tokens / (past.prefill_tokens + past.loaded_tokens) if rate else 1
    per_prompt = sum(own * n for own, n in times.items()) / count if count else 0

    def backlog(ago: float) -> float:
        """Seconds of work beyond a prompt under way on each worker, and a short wait."""
        then = history.usage(0, ago)
        # A prompt's cached part is unknown until it is scheduled, so the tokens may overstate the work.
        unstarted = then.mean("running") + then.mean("waiting") - then.mean("stream_seconds")
        queued = min(uncached * then.mean("queued_tokens") / rate, unstarted * per_prompt) if rate else 0
        workers = max(1, then.mean("prefill_workers") or then.mean("decode_workers"))
        return max(0, queued - (per_prompt + CALM_WAIT * ttft) * workers)

    queued = backlog(0)

    def arriving(usage: LoadSums) -> float:
        # A long step is counted when it ends, so a window may hold more work than time.
        done = min(usage.remote_prefill_seconds, usage.prefill_workers)
        done += min(usage.local_prefill_seconds, usage.decode_workers)
        return max(0, done + queued - backlog(usage.seconds)) / usage.seconds * _refusal_factor(usage)

    planned = work = arriving(usage)
    if slow < count:  # otherwise a reserve would help no request
        work *= growth
        planned = max(work / BUSIEST, workers_for(work, times, _dispersion(history), target))
    planned = max(planned, growth * usage.mean("prefill_copy_seconds") / BUSIEST)
    pressing = arriving(surge) + queued / CLEARING_SECONDS if queued else 0
    loaded = f"{usage.mean('loaded_tokens'):,.0f} loaded from host memory or the store, "
    evidence = (
        f"{usage.mean('prefill_tokens'):,.0f} uncached tokens/s at {rate:,.0f} a worker, "
        f"{loaded if usage.loaded_tokens else ''}"
        f"{history.usage(0).mean('queued_tokens'):,.0f} queued, {usage.refused:.0f} requests refused"
    )
    # Two thresholds, so that the condition does not blink.
    history.slow_prompts = slow > max(0.5, count * (0.03 if history.slow_prompts else 0.05))
    missed = (
        f"about 5% of the prompts or more take longer than ttft, {spec.autoscaling.ttft}, on an idle worker"
    )
    return work, WorkerDemand(max(planned, pressing), evidence, missed if history.slow_prompts else None)


def _decode(
    spec: Spec, history: LoadHistory, usage: LoadSums, factor: float, own: float, reserve: bool
) -> WorkerDemand:
    """A step costs what it does for one request, `idle`, plus something for each further token.

    Those further costs add up to `work` seconds each second, however many workers share them. So n workers
    take idle / (1 - work / n) for a step. A request stays in proportion to that, and so does its KV.
    `factor` multiplies the measured load, and `own` is the workers' worth of prompts that they compute.
    """
    tpot, idle = seconds(spec.autoscaling.tpot), history.solo_step_seconds
    step = usage.stream_seconds / usage.stream_steps if usage.stream_steps else idle
    streams, running, serving = (usage.mean(name) for name in ("stream_seconds", "running", "decode_workers"))
    # Whatever `idle` says, a step's first request takes at least its equal share. So lone ones are no `work`.
    fixed = usage.decode_steps * max(idle, usage.decode_seconds / max(1, usage.stream_steps))
    work = max(0, usage.decode_seconds - fixed) / usage.seconds * factor + own
    if reserve:
        # About this many requests would share the workers. The fewer, the more their number varies.
        concurrency = usage.mean("stream_steps") * min(tpot, 4 * step)
        work *= 1 + min(0.5, DEVIATIONS / math.sqrt(max(1, concurrency)))

    held, step_ratio = usage.mean("held"), min(1, idle / step) if step else 1
    workers = work + factor * held * step_ratio / (FULLEST if reserve else 1)
    if idle < tpot:
        allowed = idle + (STEP_MARGIN if reserve else 1) * (tpot - idle)
        # Once each request has a worker to itself, another worker does nothing.
        workers = max(workers, min(work / (1 - idle / allowed), factor * streams + own))
    if held < serving / 2 and not usage.refused and (step < tpot / 3 or idle >= tpot):
        # A fixed number of clients keeps `work` near the number of workers, however well they are served.
        workers = min(workers, round(serving))
    workers = max(workers, factor * usage.mean("decode_copy_seconds") / BUSIEST)

    evidence = (
        f"{running:.0f} requests running, {usage.mean('waiting'):.0f} waiting, {usage.refused:.0f} refused, "
        f"KV {usage.mean('kv_held') / max(1, serving):.0%} full, "
        f"{1000 * step:.1f} ms a step and {1000 * idle:.1f} when idle"
    )
    missed = f"an idle decode worker takes longer for a token than tpot, {spec.autoscaling.tpot}"
    return WorkerDemand(workers, evidence, missed if idle >= tpot and serving else None)
