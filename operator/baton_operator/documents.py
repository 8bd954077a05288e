"""Reads manifests as editors and kubectl save them."""

import json
import sys
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import yaml

from baton_operator.names import GROUP, KIND, Json
from baton_operator.resource import Resource, parse_resource
from baton_operator.spec import SpecError


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML would keep the last of two equal keys and say nothing."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} appears twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# To Kubernetes a date is text, and so are bytes in base64.
for _tag in ("timestamp", "binary"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: node.value)


def read_documents(path: str) -> list[Any]:
    """The documents of a YAML or JSON file. `-` is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SpecError(
            f"{path} is not UTF-8 or UTF-16 text (byte {error.start}); save it as UTF-8"
        ) from None
    try:
        return [json.loads(text)]  # first, because JSON may be indented with tabs and YAML may not
    except ValueError:
        pass
    try:
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SpecError(f"{path}{line}: {error.problem}{_invisible_cause(text)}") from None
    except yaml.YAMLError as error:
        raise SpecError(f"{path}: {error}") from None


def _invisible_cause(text: str) -> str:
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip(" ").startswith("\t"):
            return f"; line {number} is indented with a tab, and YAML needs spaces"
        if "\N{NO-BREAK SPACE}" in line:
            return f"; line {number} has a no-break space, and YAML needs a plain one"
    return ""


def read_resources(path: str) -> list[Resource]:
    """The file's `InferenceService`s. Objects of other kinds are passed over."""
    resources, others = [], []
    for document in _objects(read_documents(path)):
        ours = str(document.get("apiVersion")).startswith(f"{GROUP}/")
        if document.get("kind") != KIND:
            if ours:
                raise SpecError(f"{path}: kind must be {KIND}, not {document.get('kind')!r}")
            others.append(str(document.get("kind", "a document with no kind")))
            continue
        try:
            resources.append(parse_resource(document))
        except SpecError as error:
            raise SpecError(f"{path}: {error}") from None
    if not resources:
        raise SpecError(f"{path} has no {KIND}" + (f", only: {', '.join(others)}" if others else ""))
    return resources


def _objects(documents: list[Any]) -> Iterator[Json]:
    for document in documents:
        if isinstance(document, list):
            yield from _objects(document)
        elif isinstance(document, dict) and isinstance(document.get("items"), list):
            yield from _objects(document["items"])
        elif isinstance(document, dict):
            yield document
