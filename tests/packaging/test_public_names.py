"""`public_names.txt` only grows: a released name stays, as docs/reference/compatibility.md promises."""

import re
import subprocess
import sys
from pathlib import Path

import yaml

from baton_runtime.api.openai.endpoints import ENDPOINTS
from scripts.generate import ROOT


def fields(schema, path):
    yield f"field {path}: {schema.get('type', 'any')}"
    yield from (f"field {path} = {value}" for value in schema.get("enum", ()))
    if re.fullmatch(r"spec\.(prefill|decode)\.engine", path):  # one model makes these and spec.engine
        return
    for name, child in schema.get("properties", {}).items():
        yield from fields(child, f"{path}.{name}")
    if "items" in schema:
        yield from fields(schema["items"], f"{path}[]")


def values(tree, path=""):
    for name, child in tree.items():
        yield f"value {path}{name}"
        if isinstance(child, dict) and not name.lower().endswith(("resources", "securitycontext")):
            yield from values(child, f"{path}{name}.")


def help_of(*command):
    return subprocess.check_output([sys.executable, "-m", "baton_operator", *command, "--help"], text=True)


def listed_in(page, cell, package):
    """The names in a column of the page's tables that the source still has."""
    cells = re.findall(cell, (ROOT / "docs" / page).read_text(), re.MULTILINE)
    source = "".join(file.read_text() for file in (ROOT / package).rglob("*.py"))
    return [name for name in re.findall(r"`(\w+)`", "".join(cells)) if f'"{name}"' in source]


def present_names():
    for version in yaml.safe_load((ROOT / "crds/inferenceservices.yaml").read_text())["spec"]["versions"]:
        yield f"version {version['name']}"
        for part in "spec", "status":
            yield from fields(version["schema"]["openAPIV3Schema"]["properties"][part], part)
    yield from values(yaml.safe_load((ROOT / "charts/baton/values.yaml").read_text()))
    for command in re.search(r"\{(.*)\}", help_of())[1].split(","):
        flags = re.findall(r"^  (--[\w-]+)", help_of(command), re.MULTILINE)
        yield from (f"flag {command} {flag}" for flag in flags)
    yield from (f"route {path}" for path in ENDPOINTS)
    for page in (
        "reference/observability.md",
        "guides/troubleshooting.md",
    ):  # test_docs.py holds these to what is exported
        text = (ROOT / "docs" / page).read_text()
        yield from (f"metric {name}" for name in re.findall(r"`(baton_\w+)`", text))
    yield from (
        f"status {name}" for name in listed_in("guides/troubleshooting.md", r"^\| (`[A-Z].*?) \|", "operator")
    )
    yield from (
        f"error {name}" for name in listed_in("reference/api.md", r"^\| [45]\d\d[^|]* \| (.*?) \|", "runtime")
    )


def test_no_public_name_is_lost_and_each_new_one_is_listed():
    listed = set(Path(__file__).with_name("public_names.txt").read_text().splitlines())
    present = set(present_names())
    assert not listed - present, "users rely on these, so keep them working"
    assert not present - listed, "add these to public_names.txt, once their names are final"
