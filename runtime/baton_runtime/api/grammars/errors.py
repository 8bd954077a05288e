"""llguidance's errors, reworded for a user who has written only a schema or a regex."""

import re

_COMPLEX = "it is too complex; simplify its patterns, lengths or `multipleOf`"
# The first that matches is used. Only the user's own text and plain English pass through its groups.
_REASONS = {
    r"Unimplemented keys: \[(.*)\]": r"these keywords are not supported: \1",
    r"Unknown format: (.*)": r"the format '\1' is not supported",
    r"Invalid type: (.*)": r"'\1' is no type of JSON Schema",
    r"Expected f64 for '(\w+)'": r"`\1` must be a number",
    r"Expected (?:an? )?(positive integer|array|string|boolean) for '([$\w]+)'": r"`\2` needs a JSON \1",
    r"schema: ([$\w]+) must be (an? [a-z ]+)": r"`\1` must be \2",
    r"(?:Pointer|Anchor) '(.*)' does not exist": r"a `$ref` points to '\1', which does not exist",
    r"Resource '(?:json-schema:///)?(.*)' is not present": r"it refers to '\1', and nothing is fetched",
    r"Invalid URI reference '(.*)':": r"'\1' is no valid `$ref` or `$id`",
    r"circular references with sibling keys": "a `$ref` that leads back to itself cannot have other keywords",
    r"oneOf constraints": "the choices of a `oneOf` may overlap; use `anyOf`",
    r"regexes (/.*/) and (/.*/) are not disjoint": r"a key can match both \1 and \2 of `patternProperties`",
    r"min/maxProperties only": "`minProperties` and `maxProperties` need all of `properties` to be required",
    r"'multipleOf' has too many digits|invalid multiple of": "the value of a `multipleOf` is not supported",
    r"regex for (?:integer|float) range": "a `minimum` or `maximum` is out of range",
    r"lookarounds not supported.* in regex (/.*/)": r"\1 has a word boundary, or an anchor inside it",
    r"regex parse error:[\s\S]*?\nerror: decimal literal": "a length or a count of repetitions is too large",
    r"regex parse error:[\s\S]*?\nerror: (.*)": r"a pattern is invalid: \1",
    r"Unsatisfiable schema: (\w+ \(.*?\) is greater than [\w ]+ \(.*?\))": r"nothing matches it: \1",
    r"Unsatisfiable schema: required property '(.*)' is": r"nothing matches its required property '\1'",
    r"Unsatisfiable schema|^NoExtension": "nothing matches it",
    r"Unable to determine|lexer error|Parser Error|too (?:big|large|many)|fuel": _COMPLEX,
}


def explain_error(complaint: str) -> str:
    complaint = re.split(r"\n +\d+ \| ", complaint)[0]  # what follows quotes the grammar
    for pattern, reason in _REASONS.items():
        if found := re.search(pattern, complaint):
            text = found.expand(reason)
            return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
    return "it is invalid, or combines keywords in a way that is not supported"
