"""`python -m baton_runtime.tools.status URL`: a router's workers as a table."""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Callable
from http.client import HTTPException
from typing import Any

from baton_runtime.load import ADAPTER_DIFFERS_CAUSE
from baton_runtime.options import API_KEY_ENV

TIMEOUT_SECONDS = 10

Worker = dict[str, Any]


class StatusError(Exception):
    pass


def _state(worker: Worker) -> str:
    return "quiet" if worker["quiet"] else "ready" if worker["ready"] else "draining"


def _adapter_states(worker: Worker) -> dict[str, dict[str, str]]:
    return dict(worker.get("adapter_states", {}))


def _adapters(worker: Worker) -> str:
    """Those that it has loaded, of those that are declared."""
    states = [adapter["state"] for adapter in _adapter_states(worker).values()]
    return f"{sum(state in ('loaded', 'pooled') for state in states)}/{len(states)}"


def _adapter_faults(workers: list[Worker]) -> list[str]:
    counts = Counter(
        (name, adapter["cause"])
        for worker in workers
        for name, adapter in _adapter_states(worker).items()
        if adapter["state"] == "failed"
    )
    loaded = {
        (name, adapter["source"], adapter["id"])
        for worker in workers
        for name, adapter in _adapter_states(worker).items()
        if adapter["state"] in ("loaded", "pooled")
    }
    contents = Counter((name, source) for name, source, _ in loaded)
    return [
        f"adapter {name} failed on {count} of {len(workers)} workers: {cause}"
        for (name, cause), count in sorted(counts.items())
    ] + [f"adapter {name}: {ADAPTER_DIFFERS_CAUSE}" for (name, _), n in sorted(contents.items()) if n > 1]


_COLUMNS: dict[str, Callable[[Worker], object]] = {
    "ROLE": lambda worker: worker["role"],
    "POD": lambda worker: worker["pod"],
    "STATE": _state,
    "ADDRESS": lambda worker: worker["address"],
    "DEVICE": lambda worker: worker["device"],
    "RANKS": lambda worker: worker["ranks"],
    "TRANSPORT": lambda worker: worker["transport"],
    "HANDOFF": lambda worker: worker.get("handoff", "untried"),
    "RUNNING": lambda worker: worker["running"],
    "WAITING": lambda worker: worker["waiting"],
    "PAGES": lambda worker: f"{worker['pages_in_use']}/{worker['pages_total']}",
    "STATES": lambda worker: f"{worker['states_in_use']}/{worker['states_total']}",
    "ADAPTERS": _adapters,
    "PREFILLED": lambda worker: worker["prefill_tokens"],
    "GENERATED": lambda worker: worker["generated_tokens"],
    "KV-IN": lambda worker: f"{worker['kv_bytes_received'] / 2**20:.1f}MiB",
    "DETERMINISTIC": lambda worker: "yes" if worker.get("deterministic") else "no",
    "FINGERPRINT": lambda worker: worker["fingerprint"][:12],
}


def table(workers: list[Worker]) -> str:
    fields = {"STATES": "states_total", "ADAPTERS": "adapter_states"}
    unused = {name for name, field in fields.items() if not any(worker.get(field) for worker in workers)}
    columns = {name: cell for name, cell in _COLUMNS.items() if name not in unused}
    rows = [list(columns), *([str(cell(worker)) for cell in columns.values()] for worker in workers)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    faults = sorted({str(worker["handoff_fault"]) for worker in workers if worker.get("handoff_fault")})
    faults += _adapter_faults(workers)
    faults += sorted(
        {f"not deterministic: {why}" for worker in workers if (why := worker.get("nondeterminism"))}
    )
    if count := sum(worker.get("model_impl") == "transformers" for worker in workers):
        faults.append(
            f"the model runs through the transformers fallback on {count} of {len(workers)} workers"
        )
    return "\n".join([*lines, *([""] if faults else []), *faults])


def report(url: str, api_key: str) -> str:
    """`url` may be the base URL that an OpenAI client takes, and may lack its scheme."""
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/workers"
    try:
        request = urllib.request.Request(url)
        if api_key:
            request.add_unredirected_header("Authorization", f"Bearer {api_key}")
        with urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS) as reply:
            body = reply.read()
    except urllib.error.HTTPError as error:
        if error.code == 401:
            fault = "refused the API key in" if api_key else "needs an API key; set"
            raise StatusError(f"{url} {fault} ${API_KEY_ENV}") from None
        raise StatusError(f"{url} answered {error.code} {error.reason}; is it a Baton router?") from None
    except (OSError, ValueError, HTTPException) as error:
        raise StatusError(f"cannot reach {url}: {getattr(error, 'reason', error)}") from None
    try:
        workers = json.loads(body)
        return "The router has no workers; its /ready says why." if workers == [] else table(workers)
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StatusError(f"{url} did not answer with a list of workers; is it a Baton router?") from None


def main() -> int:
    parser = argparse.ArgumentParser(
        "baton status", description="Print a router's workers.", epilog=f"${API_KEY_ENV} gives the API key."
    )
    parser.add_argument("url", help="the router's, such as http://127.0.0.1:8000")
    try:
        print(report(parser.parse_args().url, os.environ.get(API_KEY_ENV, "").strip()))
    except StatusError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
