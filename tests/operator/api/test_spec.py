"""Parsing and validating a spec."""

import re

import pytest

from baton_operator.api.resource import parse_section
from baton_operator.api.rules import check_name, check_spec
from baton_operator.api.spec import Spec, SpecError, seconds
from tests.support.specs import ACCEPTED, REFUSED


def checked(spec: dict) -> Spec:
    parsed = parse_section(Spec, spec, "spec")
    check_spec(parsed, in_pods=True)
    return parsed


@pytest.mark.parametrize("spec", ACCEPTED)
def test_a_good_spec_is_read_as_written(spec: dict) -> None:
    assert checked(spec).model_dump(by_alias=True, exclude_unset=True) == spec


@pytest.mark.parametrize(("spec", "named"), REFUSED)
def test_a_bad_spec_is_refused_by_its_field(spec: dict, named: str) -> None:
    with pytest.raises(SpecError, match=re.escape(f"{named}:")):
        checked(spec)


@pytest.mark.parametrize(
    ("spec", "nearest"),
    [
        ({"modle": "a/b"}, "model"),
        ({"decode": {"replica": 2}}, "replicas"),
        ({"prefill": {"engine": {"context_length": 9}}}, "contextLength"),
        ({"decode": {"pageSize": 2}}, "engine.pageSize"),
        ({"maxReplicas": 2}, "prefill.maxReplicas or decode.maxReplicas"),
        ({"adapters": [{"name": "a", "sorce": "a/b"}]}, "source"),
        ({"tenants": [{"name": "a", "tokensPerMinute": 9}]}, "limits.tokensPerMinute"),
        ({"cache": {"claimname": "a"}}, "claimName"),
    ],
)
def test_a_misspelt_field_gets_the_nearest_name(spec: dict, nearest: str) -> None:
    with pytest.raises(SpecError, match=f"did you mean {nearest}\\?"):
        checked(spec)


def test_an_option_that_does_not_exist_is_not_taken_for_a_misspelling() -> None:
    with pytest.raises(SpecError, match=r"spec\.engine\.nodeSize: unknown field; the fields here .*dtype"):
        checked({"model": "a/b", "engine": {"nodeSize": 2}})


def test_a_role_overrides_only_the_options_that_it_sets() -> None:
    spec = checked(
        {"model": "a/b", "engine": {"dtype": "float16", "pageSize": 8}, "decode": {"engine": {"pageSize": 4}}}
    )
    assert (spec.engine_of("decode").dtype, spec.engine_of("decode").page_size) == ("float16", 4)
    assert spec.engine_of("prefill").page_size == 8


def test_an_empty_field_is_unset() -> None:
    assert checked({"model": "a/b", "engine": None, "decode": {"replicas": None}}).decode.lower_bound == 1


@pytest.mark.parametrize(
    ("text", "value"), [("500ms", 0.5), ("1h30m", 5400), ("1.5m", 90), ("1m1ms", 60.001)]
)
def test_durations_are_go_durations(text: str, value: float) -> None:
    assert seconds(text) == pytest.approx(value)


@pytest.mark.parametrize("name", ["c" * 41, "llama-3.1", "8b", "Chat", "chat-"])
def test_a_name_must_suit_a_service(name: str) -> None:
    with pytest.raises(SpecError, match=name):
        check_name(name)
