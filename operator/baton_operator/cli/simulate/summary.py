"""A simulation's figures, as JSON and as text."""

from baton_operator.api.names import Json
from baton_operator.api.spec import seconds
from baton_operator.cli.simulate.accuracy import left_out_errors, throughput_errors
from baton_operator.cli.simulate.comparison import Baselines, PolicyRun
from baton_operator.cli.simulate.costs import HARDWARE, errors
from baton_operator.cli.simulate.replay import ReplayOutcome, Scenario

TITLES = {"baton": "Baton", "static": "Static", "hpa": "HPA-style"}


def summarize(scenario: Scenario, run: PolicyRun, baselines: Baselines | None) -> Json:
    targets = scenario.spec.autoscaling
    policies = {
        "baton": _figures(run.outcome)
        | {
            "changes": [{"at_s": at, **vars(change)} for at, change in run.policy.changes],
            "limits": [{"seconds": lasted, **vars(limit)} for lasted, limit in run.policy.limits.values()],
        }
    }
    summary: Json = {
        "simulated": True,
        "model": {
            "hardware": HARDWARE,
            "pod_start_s": scenario.pod_start,
            "worst_step_error": round(max(map(abs, errors(scenario.costs))), 4),
            "worst_left_out_error": round(max(map(abs, left_out_errors())), 4),
            "throughput_errors": {name: round(e, 4) for name, e in throughput_errors(scenario.costs).items()},
        },
        "requests": len(scenario.requests),
        "prompt_tokens": sum(request.prompt_tokens for request in scenario.requests),
        "duration_s": round(scenario.seconds, 2),
        "targets": {"ttft_s": seconds(targets.ttft), "tpot_s": seconds(targets.tpot)},
        "initial": run.initial,
        "policies": policies,
    }
    if baselines:
        summary["goal"] = round(baselines.goal, 6)
        summary["largest"] = baselines.largest.setting | _figures(baselines.largest.outcome)
        policies["static"] = _figures(baselines.static.outcome) | {"setting": baselines.static.setting}
        tuned, *others = (
            _figures(outcome) | {"setting": tried._asdict()} for tried, outcome in baselines.hpa
        )
        policies["hpa"] = tuned | {"other_settings": others}
    return summary


def _figures(outcome: ReplayOutcome) -> Json:
    return {
        "attainment": round(outcome.attainment, 6),
        "gpu_hours": round(outcome.gpu_seconds / 3600, 4),
        "peak_gpus": max(prefill + decode for _, prefill, decode in outcome.pods),
        "over_ttft": outcome.late_first,
        "over_tpot": outcome.slow,
        "refused": outcome.refused,
        "cached_tokens": outcome.cached._asdict(),
    }


def describe(summary: Json) -> str:
    model, policies, targets = summary["model"], summary["policies"], summary["targets"]
    worst = max(map(abs, model["throughput_errors"].values()))
    lines = [
        f"Simulated: {model['hardware']} for each replica, and {model['pod_start_s']:g} s to start one.",
        f"The model is within {model['worst_step_error']:.1%} of the measured steps, and {worst:.1%} of the "
        "measured throughputs.",
        f"{summary['requests']:,} requests in {summary['duration_s'] / 60:.1f} min; "
        f"ttft {targets['ttft_s']:g} s, tpot {1000 * targets['tpot_s']:g} ms.",
        "",
        f"{'':9}  Attainment  GPU-hours  Peak GPUs  Over ttft  Over tpot    Refused",
    ]
    for name, row in policies.items():
        counts = "".join(f"{row[key]:11,}" for key in ("peak_gpus", "over_ttft", "over_tpot", "refused"))
        lines.append(f"{TITLES[name]:9}{row['attainment']:12.2%}{row['gpu_hours']:11.2f}{counts}")
    lines.append("")
    if "goal" in summary:
        lines += _comparisons(summary)
    if any((cached := policies["baton"]["cached_tokens"]).values()):
        device, host, store = (f"{tokens / summary['prompt_tokens']:.1%}" for tokens in cached.values())
        lines.append(
            f"Baton found {device} of the prompt tokens on a GPU, {host} in host memory, "
            f"and {store} in the store."
        )
    lines.append(f"Baton changed the counts {len(policies['baton']['changes'])} times.")
    lines += [f"{x['reason']} for {x['seconds']:.0f} s: {x['message']}." for x in policies["baton"]["limits"]]
    return "\n".join(lines)


def _comparisons(summary: Json) -> list[str]:
    baton, static, hpa = (summary["policies"][name] for name in TITLES)
    largest, setting = summary["largest"], hpa["setting"]

    def layout(counts: Json) -> str:
        return f"{counts['prefill']} prefill + {counts['decode']} decode"

    def against(other: Json) -> str:
        saved = 1 - baton["gpu_hours"] / max(other["gpu_hours"], 1e-4)
        ahead = 100 * (baton["attainment"] - other["attainment"])
        return (
            f"Baton uses {abs(saved):.1%} {'fewer' if saved >= 0 else 'more'} GPU-hours, "
            f"and attains {abs(ahead):.2f} points {'more' if ahead >= 0 else 'less'}"
        )

    prefill = f"{setting['prefill']:g} requests"
    if setting["prefill_metric"] == "busy":
        prefill = f"{setting['prefill']:.0%} busy"
    aim = f"{setting['decode']:g} requests a decode pod" + f" and {prefill} a prefill pod" * bool(
        largest["prefill"]
    )
    lines = [
        f"The other two are the cheapest found that attain {summary['goal']:.2%}, where {layout(largest)} "
        f"attain {largest['attainment']:.2%}.",
        f"Static is {layout(static['setting'])}: {against(static)}.",
        f"HPA-style aims at {aim}: {against(hpa)}.",
    ]
    if hpa["attainment"] < summary["goal"]:
        lines.append("No HPA-style setting that was tried attains that much, so this is the nearest.")
    equals = [row for row in hpa["other_settings"] if row["attainment"] >= baton["attainment"]]
    if hpa["attainment"] < baton["attainment"] and equals:
        hours = min(row["gpu_hours"] for row in equals)
        lines.append(f"The cheapest HPA-style setting tried that attains as much as Baton takes {hours:.2f}.")
    return lines
