"""Engine options on their way from a launcher to a worker."""

import argparse

import pytest

from baton_runtime.options import SIZE_PATTERN, ConfigurationError, EngineOptions


def parse(flags):
    parser = argparse.ArgumentParser()
    EngineOptions.add_flags(parser)
    return EngineOptions.from_flags(parser.parse_args(flags))


def other_than_default(schema):
    """From the schema, so that an option added later is covered too."""
    kind = schema.get("anyOf", [schema])[0]
    if kind.get("pattern") == SIZE_PATTERN:
        return "1.5Gi"
    if "enum" in kind:
        return next(choice for choice in kind["enum"] if choice != schema["default"])
    return {"integer": 7, "number": 0.125, "string": "mlx5_0", "boolean": not schema["default"]}[kind["type"]]


def test_every_option_survives_the_trip_through_flags():
    schemas = EngineOptions.model_json_schema(by_alias=False)["properties"]
    options = EngineOptions(**{name: other_than_default(schema) for name, schema in schemas.items()})
    assert parse(options.to_flags()) == options


def test_a_template_survives_whatever_it_starts_with_or_holds():
    options = EngineOptions(chat_template="--{% if a == 'b c' %}\n{{ \"é\" }}{% endif %}")
    assert parse(options.to_flags()) == options


def test_an_option_that_was_not_set_stays_unset_and_overrides_nothing():
    assert EngineOptions().to_flags() == []
    merged = EngineOptions(page_size=4, dtype="float16").overridden_by(parse(["--page-size=16"]))
    assert (merged.page_size, merged.dtype) == (16, "float16")


@pytest.mark.parametrize("flag", ["--page-size 0", "--context-length many", "--watchdog-timeout nan"])
def test_a_bad_value_is_refused_with_its_flag(flag):
    with pytest.raises(ConfigurationError, match=flag):
        parse(flag.split())
