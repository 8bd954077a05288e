"""What `baton serve` would start, without starting it."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from baton_operator.cli import build_parser, main, spec_to_serve
from baton_operator.local.launcher import curl_line
from baton_operator.local.layout import ignored_fields, plan_workers
from baton_operator.local.machine import Machine, count_gpus
from baton_operator.resource import parse_section
from baton_operator.spec import Spec
from baton_runtime.__main__ import build_parser as runtime_parser

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
LISTING = """\
GPU 0: NVIDIA H100 (UUID: GPU-aaaa)
GPU 1: NVIDIA H100 (UUID: GPU-bbbb)
  MIG 1g.10gb     Device  0: (UUID: MIG-cccc)
"""


def served(*arguments: str) -> Spec:
    return spec_to_serve(build_parser().parse_args(["serve", *arguments]))


def placed(machine: Machine, **spec: object) -> list[tuple[str, float, int]]:
    plans = plan_workers(parse_section(Spec, {"model": "a/b"} | spec), "a/b", machine)
    parsed = [runtime_parser().parse_args(plan.arguments) for plan in plans]
    assert {flags.transfer_backend for flags in parsed} == {"local"}
    return [
        (flags.device, flags.device_share, plan.threads) for flags, plan in zip(parsed, plans, strict=True)
    ]


@pytest.mark.parametrize(
    ("visible", "count"),
    [(None, 2), ("", 0), ("-1", 0), ("1", 1), ("1, 0", 2), ("0,7,1", 1), ("GPU-bb", 1), ("MIG-cccc", 1)],
)
def test_gpus_are_counted_as_cuda_counts_them(visible: str | None, count: int) -> None:
    assert count_gpus(LISTING, visible) == count


def test_workers_take_the_cards_in_turn_and_share_what_they_must() -> None:
    assert placed(Machine(2, 12), decode={"replicas": 2}) == [
        ("cuda:0", 0.5, 4),
        ("cuda:1", 1, 4),
        ("cuda:0", 0.5, 4),
    ]
    assert placed(Machine(2, 8), prefill={"gpus": 0}) == [("cpu", 1, 4), ("cuda:0", 1, 4)]
    assert placed(Machine(0, 1)) == [("cpu", 0.5, 1), ("cpu", 0.5, 1)]


def test_the_short_form_is_one_decode_worker() -> None:
    spec = served("a/b", "--context-length", "64")
    assert (spec.model, spec.prefill.replicas, spec.decode.replicas) == ("a/b", 0, 1)
    assert spec.engine_of("decode").context_length == 64


def test_flags_override_a_manifest() -> None:
    spec = served(str(EXAMPLES / "llama-gpu.yaml"), "--decode=1", "--model=c/d", "--context-length=64")
    assert (spec.model, spec.served_name, spec.prefill.replicas, spec.decode.replicas) == (
        "c/d",
        "llama",
        1,
        1,
    )
    assert spec.engine_of("prefill").context_length == spec.engine_of("decode").context_length == 64


def test_fields_that_need_a_cluster_are_named() -> None:
    assert ignored_fields(served(str(EXAMPLES / "quickstart.yaml")), Machine(0, 2)) == []
    ignored = ignored_fields(served(str(EXAMPLES / "llama-gpu.yaml")), Machine(1, 2))
    assert [field.split()[0].removeprefix("spec.") for field in ignored] == [
        "hfTokenSecretRef",
        "apiKeySecretRef",
        "cache",
        "prefill.resources",
        "decode.resources",
    ]


def test_the_curl_line_survives_any_model_name() -> None:
    name = 'it\'s "$(a)" `b`'
    assert json.loads(shlex.split(curl_line("http://[::1]:80", name, False))[-1])["model"] == name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.yaml"], "cannot read absent.yaml"),
        (["./absent"], "no model folder at /"),
        (["pvc://models/llama"], "--model"),
        (["a/b", "--decode=0"], "nothing would answer"),
        (["a/b", "--disaggregate=always"], "needs at least one prefill"),
        (["a/b", "--page-size=0"], "--page-size 0"),
        (["a/b", "--api-key="], "--api-key is empty"),
    ],
)
def test_a_mistake_is_one_line_of_error(arguments: list[str], message: str, capsys) -> None:
    assert main(["serve", *arguments]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_the_command_needs_no_cluster_library_and_no_torch() -> None:
    code = "import sys, baton_operator.cli; print({'kopf', 'kubernetes', 'torch'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
