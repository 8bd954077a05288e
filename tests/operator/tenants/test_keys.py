"""Reading the tenants' keys from Secrets, and what a broken one does."""

import base64
import json
from dataclasses import replace

import pytest
import yaml

from baton_operator.api.names import MAX_NAME_LENGTH
from baton_operator.api.spec import MAX_ADAPTER_CHARACTERS, MAX_TENANTS
from baton_operator.manifests.config_map import config_map
from baton_operator.manifests.file_server import served_adapters
from baton_operator.tenants.config import build_config, with_serial
from baton_operator.tenants.keys import MAX_KEYS, tenant_keys
from baton_runtime.live_config import keys_in
from baton_runtime.options import MAX_ADAPTERS
from tests.support.manifests import resource
from tests.support.specs import KEYED, adapters_from, tenants


def read(secret, *names):
    return tenant_keys(resource(**tenants(*names)).spec.all_tenants, {"keys": secret})


def data(**values):
    return {"data": {name: base64.b64encode(value).decode() for name, value in values.items()}}


@pytest.mark.parametrize(
    "value",
    [
        b"one\ntwo",
        b"\n two \r\n\r\n\tone\r\ntwo\r\n",
        b"one\rtwo\r",
        "one\r\ntwo\r\n".encode("utf-8-sig"),
    ],
)
def test_keys_are_read_however_their_file_was_saved(value):
    found = read(data(a=value), "a")
    assert (found.keys, found.faults) == ({"a": [b"one", b"two"]}, {})


@pytest.mark.parametrize("value", ["key\n", "#key", "two words", "a,b;c=d", "clé\xa0", "k"])
def test_a_single_key_is_the_value_without_its_outer_blanks(value):
    found = tenant_keys(resource(**KEYED).spec.all_tenants, {"keys": data(chat=value.encode())})
    assert (found.keys, found.faults) == ({"default": [value.strip().encode()]}, {})


@pytest.mark.parametrize("tenant", ["a", "default"])
@pytest.mark.parametrize(
    ("value", "kept", "cause"),
    [
        (b"#s3cret\ngood", [b"good"], "starts with #"),
        (b"good\r\n  # s3cret team\r\n", [b"good"], "starts with #"),
        (b"#s3cret\n#s3cret", [], "starts with #"),
        (b"good\ns3cret # of the team", [b"good"], "a blank inside"),
        (b"good\ns3cret-1\ts3cret-2", [b"good"], "a blank inside"),
    ],
)
def test_a_line_that_is_no_key_is_refused_alone_and_reported(tenant, value, kept, cause):
    found = read(data(**{tenant: value}), tenant)
    [message] = found.messages
    assert found.keys == {tenant: kept} and cause in message and "s3cret" not in message


def test_two_keys_that_yaml_folded_into_a_line_are_reported():
    found = read(yaml.safe_load("stringData:\n  a:\n    one\n    two"), "a")
    assert found.keys == {"a": []} and "after a |" in found.faults["a"].message


def test_a_comment_in_a_routers_own_keys_is_no_key():
    assert keys_in(b"# team\none\n") == [b"one"]


def test_string_data_wins_and_base64_may_be_wrapped():
    secret = {"data": {"a": "b2xk", "b": "a2\nV5\n"}, "stringData": {"a": "new"}}
    assert read(secret, "a", "b").keys == {"a": [b"new"], "b": [b"key"]}


@pytest.mark.parametrize(
    ("broken", "reason", "cause"),
    [
        ({}, "MissingSecret", "Secret keys has no key a"),
        (data(a=b" \r\n"), "InvalidSecret", "a in Secret keys is empty"),
        ({"stringData": {"a": None}}, "InvalidSecret", "is empty"),
        (data(a=b"s3cret\xff"), "InvalidSecret", "is not text"),
        (data(a="s3cret\r\n".encode("utf-16")), "InvalidSecret", "in UTF-16, save it as UTF-8"),
        (data(a="s3cret".encode("utf-16-le")), "InvalidSecret", "as text in UTF-16 does"),
        (data(a=b"s3cret\x00"), "InvalidSecret", "is not text"),
        ({"stringData": {"a": "s3cret\ud800"}}, "InvalidSecret", "is not text"),
        ({"data": {"a": "s3cret-key"}}, "InvalidSecret", "is not base64"),
        ({"data": {"a": "s3creté"}}, "InvalidSecret", "is not base64"),
        ({"stringData": {"a": ["s3cret"]}}, "InvalidSecret", "one key a line"),
    ],
)
def test_a_broken_value_closes_its_tenant_alone_and_is_not_repeated(broken, reason, cause):
    found = read(broken | {"stringData": broken.get("stringData", {}) | {"b": "good"}}, "a", "b")
    [message] = found.messages
    assert (found.keys, found.faults["a"].reason) == ({"b": [b"good"]}, reason)
    assert cause in message and "s3cret" not in message


def test_a_key_of_two_tenants_is_neither_ones_and_their_others_still_work():
    found = read(data(a=b"shared\nfirst", b=b"shared", c=b"third"), "a", "b", "c")
    assert found.keys == {"a": [b"first"], "b": [], "c": [b"third"]}
    assert [message.split(" has ")[0] for message in found.messages] == [
        "tenant a: tenant b",
        "tenant b: tenant a",
    ]


def test_beyond_the_most_keys_only_the_largest_tenant_is_closed():
    found = read(data(a=b"one\ntwo", b="\n".join(map(str, range(MAX_KEYS - 1))).encode()), "a", "b")
    assert found.keys.keys() == {"a"} and "10,000 in all" in found.faults["b"].message


def test_the_default_tenant_may_be_given_limits():
    spec = resource(**KEYED, tenants=[{"name": "default", "limits": {"concurrentRequests": 8}}]).spec
    [tenant] = build_config(spec, tenant_keys(spec.all_tenants, {"keys": data(chat=b"k")}), "s").tenants
    assert (tenant.name, tenant.concurrent_requests, len(tenant.key_digests)) == ("default", 8, 1)


def test_the_largest_config_fits_a_config_map():
    names = [f"{number:063}" for number in range(MAX_TENANTS)]
    limits = {"concurrentRequests": 10**6, "tokensPerMinute": 10**12}
    length = MAX_ADAPTER_CHARACTERS - len("pvc://a")
    adapters = adapters_from(**{f"{number:0{length}}": "pvc://a" for number in range(MAX_ADAPTERS)})
    subject = resource(**KEYED, **tenants(*names, weight=10_000, limits=limits), **adapters)
    subject = replace(subject, name="c" * MAX_NAME_LENGTH)
    values = {name: "\n".join(f"{name}-{n}" for n in range(MAX_KEYS // MAX_TENANTS)) for name in names}
    keys = tenant_keys(subject.spec.all_tenants, {"keys": {"stringData": values}})
    config = build_config(subject.spec, keys, "s", served_adapters(subject))
    [text] = config_map(subject, with_serial(config, None))["data"].values()
    assert sum(len(tenant["key_digests"]) for tenant in json.loads(text)["tenants"]) == MAX_KEYS
    assert len(text) < 1 << 20
