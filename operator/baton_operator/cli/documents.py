"""Reads manifests as editors and kubectl save them, and gives each value the type that kubectl would."""

import difflib
import json
import math
import re
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any

import yaml

from baton_operator.api.names import GROUP, KIND, Json
from baton_operator.api.resource import Resource, parse_resource
from baton_operator.api.spec import SpecError

_TAG = "tag:yaml.org,2002:"
_INVISIBLE = "\N{NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}"
_CURLY_QUOTED = re.compile("[\u2018\u201c\u201e].*[\u2019\u201c\u201d]")
_MISSPELT_METADATA = 0.8


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """PyYAML would keep the last of two equal keys and say nothing."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    advice = "; put a line of --- between documents" * (key.value == "apiVersion")
                    raise _fault(key, f"{key.value} appears twice{advice}")
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: yaml.ScalarNode) -> str:
        """Refuses what a word processor or a web page leaves around an unquoted value."""
        text = str(self.construct_scalar(node))
        if node.style is None and text != text.strip(_INVISIBLE):
            raise _fault(node, f"{text!a} begins or ends with an invisible character; remove it")
        if node.style is None and _CURLY_QUOTED.fullmatch(text):
            raise _fault(node, f"{text} has curly quotes, and YAML needs straight ones")
        return text

    def construct_number(self, node: yaml.ScalarNode) -> int | float | str:
        if ":" in node.value:  # PyYAML would read 1:30 in base 60
            return str(node.value)
        if node.tag == f"{_TAG}int":
            return self.construct_yaml_int(node)
        number = self.construct_yaml_float(node)
        if not math.isfinite(number) and node.value[-1].isdigit():  # a commit, such as 12e3456
            return str(node.value)
        return _whole(number)


def _fault(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _whole(number: float) -> int | float:
    if not math.isfinite(number):
        raise ValueError(f"{number} is not a number that Kubernetes takes")
    return int(number) if number.is_integer() else number


_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), "-+0123456789")
for _name in ("int", "float"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_number)
# To Kubernetes a date is text, and so are bytes in base64 and a lone `=`.
for _name in ("str", "timestamp", "binary", "value"):
    _Loader.add_constructor(_TAG + _name, _Loader.construct_text)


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
    # Files that were joined keep their byte order marks, and Windows' `copy` ends the result with Ctrl-Z.
    text = re.sub("(?m)^\ufeff", "", text).removesuffix("\x1a")
    try:
        documents = _parse(text)
        json.dumps(documents, check_circular=False)  # as kubectl does, so a set or a cycle fails here
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SpecError(f"{path}{line}: {error.problem}{_likely_cause(text)}") from None
    except json.JSONDecodeError as error:
        raise SpecError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise SpecError(f"{path} nests too deeply, or an alias is inside its own anchor") from None
    except (yaml.YAMLError, ValueError, TypeError, LookupError) as error:  # PyYAML's tags raise all of these
        raise SpecError(f"{path}: {error}") from None
    return [document for document in documents if document is not None]


def _parse(text: str) -> list[Any]:
    try:
        return list(_json_values(text))  # first, because JSON may be indented with tabs and YAML may not
    except json.JSONDecodeError as as_json:
        try:
            return list(yaml.load_all(text, _Loader))
        except yaml.YAMLError as as_yaml:
            raise (as_json if re.match(r'[\s\[]*\{\s*"', text) else as_yaml) from None


def _json_values(text: str) -> Iterator[Any]:
    """One after another, as `jq` prints them."""

    def mapping(pairs: list[tuple[str, Any]]) -> Json:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"{twice[0]} appears twice")
        return dict(pairs)

    def number(text: str) -> int | float:
        return _whole(float(text))

    decoder = json.JSONDecoder(object_pairs_hook=mapping, parse_float=number, parse_constant=number)
    end = 0
    while (start := len(text) - len(text[end:].lstrip())) < len(text):
        value, end = decoder.raw_decode(text, start)
        yield value


def _likely_cause(text: str) -> str:
    for number, line in enumerate(text.splitlines(), 1):
        if line.lstrip(" ").startswith("\t"):
            return f"; line {number} is indented with a tab, and YAML needs spaces"
        if "\N{NO-BREAK SPACE}" in line:
            return f"; line {number} has a no-break space, and YAML needs a plain one"
        if line.startswith("```"):
            return f"; line {number} is a Markdown fence, so remove it"
        if re.match(r"\s*(-\s+)?([\w./-]+:\s+)?\{\{-?\s*[.$]", line):
            return f"; line {number} looks like a Helm template, so pass the output of `helm template`"
    return ""


def read_resources(path: str) -> list[Resource]:
    """The file's `InferenceService`s. Objects of other kinds are passed over."""
    ours, others = [], []
    for document in _objects(read_documents(path)):
        if document.get("kind") == KIND:
            ours.append(document)
        elif str(document.get("apiVersion")).startswith(f"{GROUP}/"):
            raise SpecError(f"{path}: kind must be {KIND}, not {document.get('kind')!r}")
        else:
            others.append(str(document.get("kind", "a document with no kind")))
    if not ours:
        raise SpecError(f"{path} has no {KIND}" + (f", only: {', '.join(others)}" if others else ""))

    resources: dict[tuple[str | None, str], Resource] = {}
    for number, document in enumerate(ours, 1):
        try:
            _check_metadata(document.get("metadata"))
            resource = parse_resource(document)
            if resources.setdefault((resource.namespace, resource.name), resource) is not resource:
                raise SpecError(f"an earlier one is also named {resource.name}")
        except SpecError as error:
            which = f", {KIND} {number} of {len(ours)}" if len(ours) > 1 else ""
            raise SpecError(f"{path}{which}: {error}") from None
    return list(resources.values())


def _check_metadata(metadata: object) -> None:
    """Other unknown fields pass, because a newer API server may have added them."""
    if not isinstance(metadata, dict):
        return
    for key in metadata:
        nearest = difflib.get_close_matches(str(key).lower(), ("name", "namespace"), 1, _MISSPELT_METADATA)
        if nearest and key != nearest[0]:
            raise SpecError(f"metadata.{key}: unknown field; did you mean {nearest[0]}?")
    if not isinstance(namespace := metadata.get("namespace"), str | None):
        raise SpecError(f"metadata.namespace: must be text, not {namespace!r}; put it in quotes")


def _objects(documents: list[Any]) -> Iterator[Json]:
    for document in documents:
        if isinstance(document, list):
            yield from _objects(document)
        elif isinstance(document, dict) and isinstance(document.get("items"), list):
            yield from _objects(document["items"])
        elif isinstance(document, dict):
            yield document
