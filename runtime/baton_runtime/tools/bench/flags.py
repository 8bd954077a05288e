"""The flags of `baton bench`, and the settings that follow from them."""

import argparse
import math
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

import msgspec

from baton_runtime.options import API_KEY_ENV
from baton_runtime.tools.bench.results import BenchSettings, PromptFormat
from baton_runtime.tools.bench.traces import MAX_TOKENS

_CONCURRENCY = 16
_REQUESTS = 100
_SHAPE = {"prompt_tokens": 1024, "output_tokens": 256, "prefix_tokens": 0, "prefixes": 1}
_MS_IN = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000}
_DURATION_PART = r"([0-9]+(?:\.[0-9]+)?)(ms|s|m|h)"


def parse_run(arguments: list[str]) -> argparse.Namespace:
    parser = _run_parser()
    if any("\ud800" <= character <= "\udfff" for argument in arguments for character in argument):
        parser.error("the arguments must be UTF-8, since they go into requests and results")
    flags = parser.parse_args(arguments)
    flags.api_key = (flags.api_key or os.environ.get(API_KEY_ENV, "")).strip()
    if not (flags.api_key.isascii() and flags.api_key.isprintable()):
        parser.error("the API key must be printable ASCII, since it is sent in a header")
    if flags.trace:
        for name in _SHAPE:
            if getattr(flags, name) is not None:
                parser.error(f"--{name.replace('_', '-')} does not go with --trace, which gives the prompts")
        flags.speed = flags.speed or 1.0
        return flags
    if flags.speed:
        parser.error("--speed needs --trace")
    if flags.prefixes and not flags.prefix_tokens:
        parser.error("--prefixes needs --prefix-tokens")
    for name, default in _SHAPE.items():
        setattr(flags, name, getattr(flags, name) or default)
    if flags.prefix_tokens > flags.prompt_tokens:
        parser.error(
            f"--prefix-tokens {flags.prefix_tokens} is more than --prompt-tokens {flags.prompt_tokens}, "
            "which includes the prefix"
        )
    if not flags.rate:
        flags.concurrency = flags.concurrency or _CONCURRENCY
    flags.requests = flags.requests or max(_REQUESTS, 4 * (flags.concurrency or 0))
    return flags


def settings_of(flags: argparse.Namespace, model: str, requests: int) -> BenchSettings:
    found = {
        "model": model,
        "requests": requests,
        "trace": flags.trace.name if flags.trace else None,
        "warmup": (flags.concurrency or 1) if flags.warmup is None else flags.warmup,
        # A fixed default would send the last run's prompts again, straight into its prefix cache.
        "seed": secrets.randbits(32) if flags.seed is None else flags.seed,
    }
    return msgspec.convert(vars(flags) | found, BenchSettings)


def parse_plot(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "baton bench plot", description="Compare saved runs.", allow_abbrev=False
    )
    parser.add_argument("runs", metavar="RUN", nargs="+", type=Path, help="the saved output of --json")
    parser.add_argument(
        "--output",
        metavar="FILE",
        type=Path,
        default="bench.png",
        help="PNG, SVG or PDF (default: bench.png)",
    )
    return parser.parse_args(arguments)


def _run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "baton bench",
        usage="%(prog)s URL [options]\n       %(prog)s plot RUN [RUN ...] [--output FILE]",
        description="Measure an OpenAI-compatible server under load, or plot saved runs.",
        allow_abbrev=False,
    )

    def count(
        group: argparse._ArgumentGroup, flag: str, summary: str, least: int = 1, most: float = MAX_TOKENS
    ) -> None:
        group.add_argument(flag, metavar="N", type=_between(least, most), help=summary)

    group = parser.add_argument_group("server")
    group.add_argument("url", metavar="URL", type=_base_url, help="such as http://127.0.0.1:8000")
    group.add_argument("--model", help="default: the one that /v1/models lists")
    group.add_argument("--api-key", metavar="KEY", help=f"default: ${API_KEY_ENV}, which `ps` does not show")
    group.add_argument(
        "--timeout",
        dest="timeout_ms",
        metavar="DURATION",
        type=_milliseconds,
        default="10m",
        help="the silence after which a request has failed (default: 10m)",
    )

    group = parser.add_argument_group("load")
    kind = group.add_mutually_exclusive_group()
    count(kind, "--concurrency", f"keep N requests in flight (default: {_CONCURRENCY})")
    kind.add_argument("--rate", metavar="R", type=_positive, help="Poisson arrivals, R requests a second")
    kind.add_argument("--trace", metavar="FILE", type=Path, help="replay an Azure or a Mooncake trace")
    group.add_argument("--speed", metavar="X", type=_positive, help="replay X times as fast (default: 1)")
    count(
        group, "--requests", f"default: {_REQUESTS}, or 4 times the concurrency if more, or the whole trace"
    )
    count(group, "--warmup", "unmeasured requests to send first (default: the concurrency, or 1)", least=0)
    summary = "repeat a run's times and prompts, which may be cached (default: random)"
    count(group, "--seed", summary, least=0, most=math.inf)

    group = parser.add_argument_group("requests")
    count(group, "--prompt-tokens", f"with the prefix (default: {_SHAPE['prompt_tokens']})")
    count(group, "--output-tokens", f"default: {_SHAPE['output_tokens']}")
    count(group, "--prefix-tokens", "how much of each prompt is a shared prefix (default: 0)", least=0)
    count(group, "--prefixes", "how many different prefixes there are (default: 1)")
    group.add_argument(
        "--prompt-format",
        choices=get_args(PromptFormat),
        default="tokens",
        help="a completion of token ids, a completion of text, or a chat (default: tokens)",
    )
    group.add_argument(
        "--extra-body",
        metavar="JSON",
        type=_extra_body,
        default="{}",
        help='fields to set in each request, such as {"temperature": 0.7}; null removes one',
    )

    group = parser.add_argument_group("results")
    for name, meaning in ("ttft", "time to first token, such as 500ms"), ("tpot", "time per output token"):
        summary = f"goodput's target for the {meaning}"
        group.add_argument(
            f"--{name}", dest=f"{name}_ms", metavar="DURATION", type=_milliseconds, help=summary
        )
    group.add_argument("--json", action="store_true", help="print JSON instead of the table")
    return parser


def _base_url(text: str) -> str:
    """The base that an OpenAI client takes, from that, from a bare address, or from a whole route."""
    if "@" in text or "?" in text:  # not echoed: either may carry a secret, and results record the URL
        raise argparse.ArgumentTypeError("give no credentials or query in the URL; a key goes in --api-key")
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000")
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/"))
    return f"{url.scheme}://{url.netloc}{path}" + ("" if re.search(r"/v[0-9]", path) else "/v1")


def _between(least: int, most: float) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        if int(text) > most:
            raise argparse.ArgumentTypeError(f"{text!r} is more than {most:,}")
        return int(text)

    return parse


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _milliseconds(text: str) -> float:
    total = sum(float(number) * _MS_IN[unit] for number, unit in re.findall(_DURATION_PART, text))
    if not re.fullmatch(f"({_DURATION_PART})+", text) or not total:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration above 0, such as 500ms or 2s")
    return total


def _extra_body(text: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object: {error}") from None
    if own := sorted(fields.keys() & {"model", "prompt", "messages", "max_tokens", "stream"}):
        raise argparse.ArgumentTypeError(f"the benchmark sets {', '.join(own)} itself")
    if fields.get("n") not in (None, 1):
        raise argparse.ArgumentTypeError("n must be 1: TPOT is that of one answer, and `usage` counts all")
    return fields
