"""Looking into JSON Schemas that nothing has checked yet."""

import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

# Keywords that allow and forbid nothing.
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"$schema", "$id", "$comment", "$defs", "definitions"}
)
_MAX_STEPS = 256


def embedded(schema: dict[str, Any]) -> dict[str, Any]:
    """A schema that can stand within another, and whose references still start at its own root."""
    own = {key: value for key, value in schema.items() if key != "$schema"}
    return {"$id": "urn:baton:parameters", **own}


def detached(part: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """A part of `root` as a schema of its own."""
    if '"$ref"' not in json.dumps(part):
        return part
    nameless = {key: value for key, value in root.items() if key not in ("$id", "$schema")}
    text = json.dumps({**part, "$defs": {"root": nameless}})
    moved: dict[str, Any] = json.loads(text.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def target(reference: object, root: dict[str, Any]) -> object:
    """What a `$ref` with a JSON pointer points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: object = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(found, dict):
            found = found.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(found, list) and step.isdecimal() and len(step) < 9 and int(step) < len(found):
            found = found[int(step)]
        else:
            return None
    return found


def alternatives(schema: object, root: dict[str, Any]) -> list[dict[str, Any]]:
    """The schema as a choice of schemas with no reference, union or list of types at their top."""
    found: list[dict[str, Any]] = []
    pending = [schema]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        choice = pending.pop()
        if not isinstance(choice, dict):
            found.append({})
            continue
        key = next((k for k in ("anyOf", "oneOf", "type") if isinstance(choice.get(k), list)), "$ref")
        if key not in choice:
            found.append(choice)
            continue
        rest = {name: value for name, value in choice.items() if name != key}
        if key == "type":
            parts: list[object] = [{"type": kind} for kind in choice[key][:_MAX_STEPS]]
        else:
            parts = [target(choice[key], root)] if key == "$ref" else choice[key][:_MAX_STEPS]
        pending += [{**rest, **part} if isinstance(part, dict) else rest for part in parts]
    return [{}]


def objects(root: dict[str, Any]) -> Iterator[tuple[dict[str, Any], int]]:
    """Every JSON object in it, with the number of arrays and objects around it."""
    pending: list[tuple[Any, int]] = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        if isinstance(node, dict):
            yield node, depth
            node = node.values()
        pending += [(child, depth + 1) for child in node if isinstance(child, dict | list)]


def endless_references(root: dict[str, Any]) -> set[str]:
    """Those whose targets always contain themselves, so that no finite value matches them."""
    endless = {reference for node, _ in objects(root) if (reference := _of(node, "$ref", str))}

    def ends(schema: object) -> bool:
        if not isinstance(schema, dict):
            return True
        needed = list(_of(schema, "allOf", list))
        if schema.get("type") == "object":
            properties = _of(schema, "properties", dict)
            needed += [properties.get(str(name)) for name in _of(schema, "required", list)]
        elif schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
            needed.append(schema.get("items"))
        unions = [choices for key in ("anyOf", "oneOf") if (choices := _of(schema, key, list))]
        return (
            _of(schema, "$ref", str) not in endless
            and all(map(ends, needed))
            and all(any(map(ends, choices)) for choices in unions)
        )

    targets = {reference: target(reference, root) for reference in endless}
    while ending := {reference for reference in endless if ends(targets[reference])}:
        endless -= ending
    return endless


def _of(node: dict[str, Any], key: str, kind: type) -> Any:
    return node[key] if isinstance(node.get(key), kind) else kind()
