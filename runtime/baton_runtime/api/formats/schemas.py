"""Looking into JSON Schemas that nothing has checked yet."""

import json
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
