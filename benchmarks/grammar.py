"""What a schema costs in decode throughput, and what a slow one costs its neighbours, through HTTP.

Usage: python -m benchmarks.grammar [MODEL] [--streams 64] [--output 64] [--device cpu]
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.models.checkpoints import SMOLLM
from tests.support.processes.deployment import MODEL_NAME, Deployment

ROUNDS = 3
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "hobbies": {"type": "array", "items": {"type": "string"}},
    },
    "required": ["name", "age", "hobbies"],
    "additionalProperties": False,
}
PEOPLE = {"type": "array", "items": PERSON, "minItems": 100}  # so that no answer ends early
# Its automaton keeps growing while masks are computed, so each takes hundreds of times as long.
SLOW = {"type": "string", "pattern": "^.*[aeiou].{5}[^e]{500}$"}


def constrained(schema: dict) -> dict:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}}


def rate(service: Deployment, kinds: list[dict], output: int, counted: int) -> float:
    """The summed decode rates of the first `counted` streams, each from its first text to its end."""

    def stream(seed: int) -> float:
        messages = [{"role": "user", "content": "List many people as JSON."}]
        body = {
            "model": MODEL_NAME,
            "messages": messages,
            "max_tokens": output,
            "seed": seed,
            "temperature": 0,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}} | kinds[seed]
        with service.http.stream("POST", f"{service.url}/v1/chat/completions", json=body) as reply:
            events = [
                (time.perf_counter(), line) for line in reply.iter_lines() if line.startswith("data: {")
            ]
        if seed >= counted:
            return 0
        assert json.loads(events[-1][1][6:])["usage"]["completion_tokens"] == output, events[-1]
        return (output - 1) / (events[-1][0] - events[0][0])

    with ThreadPoolExecutor(len(kinds)) as threads:
        return sum(threads.map(stream, range(len(kinds))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--output", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    flags = parser.parse_args()
    free, others = {"ignore_eos": True}, flags.streams - 1
    loads = {
        "no schema": [free] * flags.streams,
        "all with a schema": [constrained(PEOPLE)] * flags.streams,
        "the same, but one is slow": [constrained(PEOPLE)] * others + [constrained(SLOW)],
    }
    with tempfile.TemporaryDirectory() as folder, Deployment(folder, flags.model, flags.device) as service:
        service.add_worker("decode", environment={"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))})
        service.wait_ready(seconds=900)
        rounds = [
            [rate(service, kinds, flags.output, others) for kinds in loads.values()] for _ in range(ROUNDS)
        ]
    base = statistics.median(rates[0] for rates in rounds)
    for name, rates in zip(loads, zip(*rounds, strict=True), strict=True):
        median = statistics.median(rates)
        print(
            f"{name}: {median:.0f} tokens/s, {median / base:.1%}; the median of {[round(r) for r in rates]}"
        )


if __name__ == "__main__":
    main()
