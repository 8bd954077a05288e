"""Reading and checking manifests."""

import json
from pathlib import Path

import pytest
import yaml

from baton_operator.api.resource import parse_section
from baton_operator.api.rules import check_name, check_spec
from baton_operator.api.spec import Spec, SpecError, seconds
from baton_operator.cli.documents import read_documents, read_resources
from tests.support.specs import ACCEPTED, REFUSED

MANIFEST = """\
apiVersion: serving.baton.dev/v1alpha1
kind: InferenceService
metadata:
  name: chat
spec:
  model: a/b
  servedModelName: café
  modelRevision: 2024-05-01
  decode:
    replicas: 3
"""
DOCUMENT = yaml.safe_load(MANIFEST.replace("2024-05-01", "'2024-05-01'"))
FROM_KUBECTL = DOCUMENT | {
    "metadata": {"name": "chat", "namespace": "a", "uid": "1", "generation": 2, "managedFields": []},
    "status": {"reason": "Ready"},
}


def checked(spec: dict) -> Spec:
    parsed = parse_section(Spec, spec, "spec")
    check_spec(parsed, in_pods=True)
    return parsed


@pytest.mark.parametrize("spec", ACCEPTED)
def test_a_good_spec_is_read_as_written(spec: dict) -> None:
    assert checked(spec).model_dump(by_alias=True, exclude_unset=True) == spec


@pytest.mark.parametrize(("spec", "named"), REFUSED)
def test_a_bad_spec_is_refused_by_its_field(spec: dict, named: str) -> None:
    with pytest.raises(SpecError, match=f"{named}:"):
        checked(spec)


@pytest.mark.parametrize(
    ("spec", "nearest"),
    [
        ({"modle": "a/b"}, "model"),
        ({"decode": {"replica": 2}}, "replicas"),
        ({"prefill": {"engine": {"context_length": 9}}}, "contextLength"),
        ({"decode": {"pageSize": 2}}, "engine.pageSize"),
        ({"maxReplicas": 2}, "prefill.maxReplicas or decode.maxReplicas"),
        ({"cache": {"claimname": "a"}}, "claimName"),
    ],
)
def test_a_misspelt_field_gets_the_nearest_name(spec: dict, nearest: str) -> None:
    with pytest.raises(SpecError, match=f"did you mean {nearest}\\?"):
        checked(spec)


def test_an_option_that_does_not_exist_is_not_taken_for_a_misspelling() -> None:
    with pytest.raises(SpecError, match=r"spec\.engine\.nodeSize: unknown field; the fields here are dtype"):
        checked({"model": "a/b", "engine": {"nodeSize": 2}})


def test_a_role_overrides_only_the_options_that_it_sets() -> None:
    spec = checked(
        {"model": "a/b", "engine": {"dtype": "float16", "pageSize": 8}, "decode": {"engine": {"pageSize": 4}}}
    )
    assert (spec.engine_of("decode").dtype, spec.engine_of("decode").page_size) == ("float16", 4)
    assert spec.engine_of("prefill").page_size == 8


def test_an_empty_field_is_unset() -> None:
    assert checked({"model": "a/b", "engine": None, "decode": {"replicas": None}}).decode.least == 1


@pytest.mark.parametrize(
    ("text", "value"), [("500ms", 0.5), ("1h30m", 5400), ("1.5m", 90), ("1m1ms", 60.001)]
)
def test_durations_are_go_durations(text: str, value: float) -> None:
    assert seconds(text) == pytest.approx(value)


@pytest.mark.parametrize("name", ["c" * 41, "llama-3.1", "8b", "Chat", "chat-"])
def test_a_name_must_suit_a_service(name: str) -> None:
    with pytest.raises(SpecError, match=name):
        check_name(name)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(MANIFEST.encode("utf-8-sig"), id="bom"),
        pytest.param(MANIFEST.encode("utf-16"), id="utf-16"),
        pytest.param(MANIFEST.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(
            f"---\n---\napiVersion: v1\nkind: Secret\n---\n{MANIFEST}---\n".encode(), id="documents"
        ),
        pytest.param(f"\ufeffkind: Secret\n\ufeff---\n\ufeff{MANIFEST}\x1a".encode(), id="joined-on-windows"),
        pytest.param(f'{{"kind": "Secret"}}\n{json.dumps(DOCUMENT, indent=2)}\n'.encode(), id="jq"),
        pytest.param(json.dumps(DOCUMENT).replace(": 3", ": 3.0").encode(), id="json-float"),
        pytest.param(json.dumps(DOCUMENT, indent="\t").encode("utf-8-sig"), id="json"),
        pytest.param(yaml.dump(FROM_KUBECTL).encode(), id="kubectl-get-one"),
        pytest.param(yaml.dump({"kind": "List", "items": [FROM_KUBECTL]}).encode(), id="kubectl-get-all"),
    ],
)
def test_a_manifest_is_read_however_it_was_saved(tmp_path: Path, data: bytes) -> None:
    (tmp_path / "saved").write_bytes(data)
    [resource] = read_resources(str(tmp_path / "saved"))
    assert (resource.name, resource.spec) == ("chat", checked(DOCUMENT["spec"]))


def test_values_have_the_types_that_kubectl_gives_them(tmp_path: Path) -> None:
    (tmp_path / "values").write_text("[1:30, =, 1e5, 2.0, 0.5, 12e3456, 0644, no, '\u201ca\u201d']")
    expected = ["1:30", "=", 100000, 2, 0.5, "12e3456", 420, False, "\u201ca\u201d"]
    assert repr(read_documents(str(tmp_path / "values"))) == repr([expected])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no InferenceService"),
        (b"kind: Pod", "only: Pod"),
        (MANIFEST.encode("latin-1"), "not UTF-8"),
        (MANIFEST.replace("  model:", "\tmodel:").encode(), "line 6 is indented with a tab"),
        (MANIFEST.replace("model: ", "model:\xa0").encode(), "line 6 has a no-break space"),
        (f"{MANIFEST}  model: c/d\n".encode(), "line 11: model appears twice"),
        (MANIFEST.replace("InferenceService", "InferenceServce").encode(), "kind must be InferenceService"),
        (MANIFEST.replace("serving.baton.dev", "serving.kserve.io").encode(), "apiVersion must be"),
        (MANIFEST.replace("spec:", "sepc:").encode(), "did you mean spec"),
        (f"```yaml\n{MANIFEST}```\n".encode(), "line 1 is a Markdown fence"),
        (MANIFEST.replace("a/b", "{{ .Values.model }}").encode(), "line 6 looks like a Helm template"),
        (MANIFEST.replace("a/b", "\u201ca/b\u201d").encode(), "line 6: .* has curly quotes"),
        (MANIFEST.replace("a/b", "a/b\u200b").encode(), r"line 6: 'a/b\\u200b' .* invisible"),
        ((MANIFEST + MANIFEST).encode(), "put a line of --- between documents"),
        (f"{MANIFEST}---\n{MANIFEST}".encode(), "2 of 2: an earlier one is also named chat"),
        (MANIFEST.replace("spec:", "  namepsace: a\nspec:").encode(), "did you mean namespace"),
        (MANIFEST.replace("spec:", "  namespace: 12\nspec:").encode(), "metadata.namespace: must be text"),
        (MANIFEST.replace(": 3", ": '3'").encode(), "replicas: must be a number without quotes"),
        (MANIFEST.replace(": 3", ": .nan").encode(), "nan is not a number"),
        (MANIFEST.replace(": 3", ": !!int x").encode(), "'x'"),
        (f"{MANIFEST}  rollout: {{drainTimeout: 600}}".encode(), "must be a duration"),
        (f"{MANIFEST}  podTemplate: &a {{spec: *a}}".encode(), "an alias is inside its own anchor"),
        (b'{\n\t"kind": "Pod",\n\t"spec": {,}}', "line 3: not valid JSON"),
        (b'{"kind": "Pod", "kind": "Job"}', "kind appears twice"),
    ],
)
def test_a_broken_file_gets_its_cause(tmp_path: Path, data: bytes, message: str) -> None:
    (tmp_path / "broken").write_bytes(data)
    with pytest.raises(SpecError, match=message):
        read_resources(str(tmp_path / "broken"))
