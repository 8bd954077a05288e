"""The `baton` command."""

import argparse
import asyncio
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

import yaml

from baton_operator import __version__
from baton_operator.api import names
from baton_operator.api.resource import parse_section
from baton_operator.api.rules import check_name, check_spec
from baton_operator.api.spec import Spec, SpecError
from baton_operator.cli.documents import read_manifest, read_resources, read_values
from baton_operator.cli.serve.launcher import ListenOptions, serve
from baton_operator.cli.serve.manifest_file import ManifestFile
from baton_operator.cli.serve.process import StartupError
from baton_operator.manifests import children
from baton_operator.manifests.config_map import config_map
from baton_operator.manifests.file_server import file_server_objects, served_adapters
from baton_operator.manifests.group import stateful_set
from baton_operator.manifests.kv_store import kv_store_objects
from baton_operator.manifests.network_policy import network_policy
from baton_operator.manifests.pdb import disruption_budgets
from baton_operator.manifests.worker import worker_images
from baton_operator.observe.workloads import count_of, is_grouped
from baton_operator.tenants.config import keyless_config
from baton_runtime import logs
from baton_runtime.equivalents import AdvisingParser
from baton_runtime.options import (
    API_KEY_ENV,
    STORE_PASSWORD_ENV,
    ConfigurationError,
    EngineOptions,
    add_lora_flag,
    read_lora_flags,
)

_KEY_HELP = f"default: ${API_KEY_ENV}, which unlike a flag is hidden from `ps`"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("baton", description="Language model serving, disaggregated.")
    parser.add_argument("--version", action="version", version=f"baton {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, parser_class=AdvisingParser)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    command = add("serve", "Serve a manifest or a model with processes on this host.")
    command.set_defaults(run=_serve)
    command.add_argument(
        "target",
        nargs="?",
        metavar="FILE|MODEL",
        help="a manifest, which flags override; a Hugging Face id; or a folder (default: --model)",
    )
    command.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    command.add_argument(
        "--port", type=_port, default=8000, help="the port (default: 8000); 0 takes a free one"
    )
    command.add_argument(
        "--prefill", type=int, metavar="N", help="fixed prefill workers (default for MODEL: 0)"
    )
    command.add_argument(
        "--decode", type=int, metavar="N", help="fixed decode workers (default for MODEL: 1)"
    )
    command.add_argument("--name", help="the resource to serve, when FILE has several")
    command.add_argument("--model", help="a Hugging Face id, a URL or a folder, instead of FILE's model")
    command.add_argument("--model-revision", help="a branch, tag or commit on the Hub, or a store's digest")
    command.add_argument("--served-model-name", help="the name that clients send (default: the model)")
    command.add_argument("--api-key", help=f"the key that clients must send; {_KEY_HELP}")
    command.add_argument(
        "--allowed-image-host",
        action="append",
        metavar="HOST",
        help="NAME or NAME:PORT, from which requests' images may be fetched; repeatable (default: none)",
    )
    command.add_argument(
        "--allowed-origin",
        action="append",
        metavar="ORIGIN",
        help="an origin whose web pages may call the API (CORS), or * for all; repeatable (default: none)",
    )
    command.add_argument(
        "--response-store",
        metavar="URL",
        help=f"a Valkey or Redis server for stored responses, with ${STORE_PASSWORD_ENV} (default: memory)",
    )
    command.add_argument("--exit-with-parent", action="store_true", help="stop when the parent process ends")
    add_lora_flag(command)
    EngineOptions.add_flags(command)

    command = add("render", "Print the Kubernetes objects that the operator would make from a manifest.")
    command.set_defaults(run=_render)
    command.add_argument("file", metavar="FILE", help="a manifest; - is standard input")
    command.add_argument("--values", metavar="FILE", help="the chart's values")

    command = add("status", "Print a running service's workers.")
    command.set_defaults(run=_status)
    command.add_argument("url", metavar="URL", help="the service, such as http://127.0.0.1:8000")
    command.add_argument("--api-key", help=f"the service's key; {_KEY_HELP}")

    add("bench", "Load any OpenAI-compatible server, and report latency, throughput and goodput.")
    add("tune", "Measure the fastest tiles for a model's experts on this GPU.")

    command = add("simulate", "Replay a trace through a manifest's scaling, against a model of GPU workers.")
    command.set_defaults(run=_simulate)
    command.add_argument("file", metavar="FILE", help="a manifest; - is standard input")
    command.add_argument("--name", help="the resource to simulate, when FILE has several")
    command.add_argument(
        "--trace",
        required=True,
        help="a file in Azure's or Mooncake's format, or ramp, steps, bursts or spikes",
    )
    command.add_argument(
        "--scale",
        type=_number(0.001, 10_000),
        default=1.0,
        metavar="N",
        help="multiply the load (default: 1)",
    )
    for target in ("ttft", "tpot"):
        command.add_argument(f"--{target}", metavar="DURATION", help=f"instead of spec.autoscaling.{target}")
    command.add_argument("--seed", type=int, default=0, help="for a built-in or multiplied load (default: 0)")
    command.add_argument(
        "--pod-start",
        type=_number(0, 3600),
        default=60.0,
        metavar="SECONDS",
        help="how long a pod takes to become ready (default: 60)",
    )
    command.add_argument(
        "--goal",
        type=_number(50, 100),
        default=99.0,
        metavar="PERCENT",
        help="tune the baselines for this much of what the largest layout attains (default: 99)",
    )
    command.add_argument(
        "--no-baselines", action="store_true", help="run only Baton's policy, which is quick"
    )
    command.add_argument("--json", action="store_true", help="print JSON, with each decision")
    command.add_argument("--plot", type=Path, metavar="FILE", help="draw load and replicas over time")

    command = add("operator", "Run the operator. The chart does this.")
    command.set_defaults(run=_operate)
    command.add_argument("--values", metavar="FILE", help="the chart's values")
    command.add_argument(
        "--namespace", action="append", default=[], help="a namespace to watch; repeatable (default: all)"
    )
    command.add_argument(
        "--health-port", type=_port, metavar="PORT", help="a port on which to answer /health and /metrics"
    )
    command.add_argument(
        "--lease",
        type=_lease,
        metavar="NAMESPACE/NAME",
        help="the Lease with which replicas elect a leader (default: none, for a lone operator)",
    )
    return parser


def main(arguments: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments[:1] == ["bench"]:  # it has its own parser
        os.execv(sys.executable, [sys.executable, "-P", "-m", "baton_runtime.tools.bench", *arguments[1:]])
    if arguments[:1] == ["tune"]:
        os.execv(sys.executable, [sys.executable, "-P", "-m", "baton_runtime.tools.tuning", *arguments[1:]])
    flags = build_parser().parse_args(arguments)
    try:
        flags.run(flags)
    except (SpecError, ConfigurationError, StartupError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _manifest_file(flags: argparse.Namespace) -> ManifestFile | None:
    target = flags.target or ""
    is_file = os.path.exists(target) or target == "-" or target.lower().endswith((".yaml", ".yml", ".json"))
    return ManifestFile(target, flags.name) if is_file and not os.path.isdir(target) else None


def spec_to_serve(flags: argparse.Namespace, file: ManifestFile | None = None) -> Spec:
    """The manifest's spec, or the short form's, with the flags laid over it."""
    if (target := flags.target or flags.model) is None:
        raise SpecError("name a manifest or a model, as in `baton serve Qwen/Qwen3-8B`")
    if file := file or _manifest_file(flags):
        spec = file.manifest.resource.spec.model_dump(by_alias=True, exclude_unset=True)
    else:
        spec = {"model": target, "prefill": {"replicas": 0}}

    given = {
        "model": flags.model,
        "modelRevision": flags.model_revision,
        "servedModelName": flags.served_model_name,
    }
    spec |= {field: value for field, value in given.items() if value is not None}
    if flags.allowed_image_host:
        spec.setdefault("router", {})["allowedImageHosts"] = flags.allowed_image_host
    if flags.allowed_origin:
        spec.setdefault("router", {})["allowedOrigins"] = flags.allowed_origin
    if flags.response_store:
        spec.setdefault("router", {}).setdefault("responseStore", {})["url"] = flags.response_store
    if sources := read_lora_flags(flags.lora):
        kept = [adapter for adapter in spec.get("adapters", []) if adapter["name"] not in sources]
        spec["adapters"] = kept + [{"name": name, "source": source} for name, source in sources.items()]
    engine = EngineOptions.from_flags(flags).model_dump(by_alias=True, exclude_unset=True)
    for role in names.WORKER_ROLES:
        workers = spec.setdefault(role, {})
        workers["engine"] = workers.get("engine", {}) | engine
        if (replicas := getattr(flags, role)) is not None:
            workers |= {"replicas": replicas, "minReplicas": None, "maxReplicas": None}
    result = parse_section(Spec, spec, "spec")
    check_spec(result, in_pods=False)
    return result


def _serve(flags: argparse.Namespace) -> None:
    if flags.api_key is not None and not flags.api_key.strip():
        raise SpecError("--api-key is empty; leave it out to serve without a key")
    key = (flags.api_key or os.environ.get(API_KEY_ENV, "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise SpecError("the API key must be printable ASCII, since clients send it in a header")
    listener = ListenOptions(flags.host, flags.port, key or None)
    file = _manifest_file(flags)
    spec = spec_to_serve(flags, file)
    with logs.unblocked():
        asyncio.run(serve(spec, file, read_lora_flags(flags.lora), listener, flags.exit_with_parent))


class _ManifestDumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        """kubectl takes `355671e2` and `09` for numbers and `y` for true, which PyYAML would leave bare."""
        quoted = re.match(r"[-+._]*[0-9]|[yYnN]$", text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style="'" if quoted else None)


_ManifestDumper.add_representer(str, _ManifestDumper.represent_text)


def _render(flags: argparse.Namespace) -> None:
    values = read_values(flags.values)
    notes, objects = [], []
    for resource in read_resources(flags.file):
        check_name(resource.name)
        check_spec(resource.spec, in_pods=True)
        images = worker_images(resource.spec, values, in_use={})
        objects += [network_policy(resource), *disruption_budgets(resource)]
        objects += children.services(resource, images)
        objects.append(config_map(resource, keyless_config(resource.spec, served_adapters(resource))))
        workloads = [*children.workloads(resource, values, images).values()]
        for workload in workloads:
            groups = count_of(workload) if is_grouped(workload) else 0
            objects += [workload, *(stateful_set(workload, number) for number in range(groups))]
        objects += file_server_objects(resource, values, workloads) + kv_store_objects(resource, values)
        secret = names.secret_name(resource.name)
        notes.append(f"# The operator also makes the Secret {secret}, with a random `{names.SECRET_KEY}`.")
        if resource.spec.requires_key:
            notes.append(f"# It adds the API keys' digests to {names.live_config_name(resource.name)}.")
    print(*notes, yaml.dump_all(objects, Dumper=_ManifestDumper, sort_keys=False), sep="\n", end="")


def _status(flags: argparse.Namespace) -> None:
    environment = {**os.environ, **({API_KEY_ENV: flags.api_key} if flags.api_key else {})}
    command = [sys.executable, "-P", "-m", "baton_runtime.tools.status", flags.url]
    os.execve(sys.executable, command, environment)


def _simulate(flags: argparse.Namespace) -> None:
    from baton_operator.cli.simulate.command import simulate  # here, so that the operator does not load numpy

    written = read_manifest(flags.file, flags.name).resource.spec
    fields = written.model_dump(by_alias=True, exclude_unset=True)
    targets = {name: value for name in ("ttft", "tpot") if (value := getattr(flags, name)) is not None}
    spec = parse_section(Spec, fields | {"autoscaling": fields.get("autoscaling", {}) | targets}, "spec")
    check_spec(spec, in_pods=False)
    simulate(spec, flags)


def _operate(flags: argparse.Namespace) -> None:
    # Here, so that a host that only serves needs neither kopf nor the Kubernetes client.
    from baton_operator.controller.kube import NoCredentials
    from baton_operator.controller.main import run_operator

    logs.configure()
    logging.getLogger("baton_operator").setLevel(logging.INFO)
    try:
        with logs.unblocked():
            asyncio.run(
                run_operator(read_values(flags.values), flags.namespace, flags.health_port, flags.lease)
            )
    except NoCredentials as error:
        raise StartupError(str(error)) from None


def _number(least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= float(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a number from {least:g} to {most:g}")
        return float(text)

    return number


def _lease(text: str) -> names.ResourceKey:
    if not re.fullmatch(r"[-a-z0-9]+/[a-z0-9][-.a-z0-9]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAMESPACE/NAME")
    return names.ResourceKey(*text.split("/"))


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)
