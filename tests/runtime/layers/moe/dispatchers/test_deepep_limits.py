from types import SimpleNamespace

import pytest

from baton_runtime.layers.moe.dispatchers.deepep_limits import (
    LOW_LATENCY_CAPS,
    DeepEPModes,
    DeepEPShape,
    choose_modes,
    safe_caps,
)
from baton_runtime.options import ConfigurationError


def pods(count, ranks):
    return [pod for pod in range(count) for _ in range(ranks)]


V3 = DeepEPShape(hidden=7168, top_k=8, slots=288, hosts=pods(4, 8))


@pytest.mark.parametrize(
    ("name", "changes", "decodes", "modes"),
    [
        ("auto", {}, 0, DeepEPModes(True, 0)),
        ("auto", {}, 128, DeepEPModes(True, 128)),
        ("auto", {}, 129, DeepEPModes(True, 256)),
        ("auto", {}, 1000, DeepEPModes(True, 256)),
        ("normal", {}, 64, DeepEPModes(True, 0)),
        ("low_latency", {}, 0, DeepEPModes(False, 128)),
        ("auto", {"hidden": 1024}, 64, DeepEPModes(True, 0)),
        ("auto", {"hosts": pods(4, 4)}, 0, DeepEPModes(False, 128)),
    ],
)
def test_the_modes_suit_the_role_and_the_model(name, changes, decodes, modes):
    assert choose_modes(name, V3._replace(**changes), decodes, LOW_LATENCY_CAPS) == modes


@pytest.mark.parametrize(
    ("capability", "build", "cap"),
    [((9, 0), {}, 256), ((10, 0), {}, 128), ((12, 0), {}, 128), ((10, 0), {"COMBINE_IS_FENCED": True}, 256)],
)
def test_blackwell_sends_256_tokens_only_through_a_build_with_the_fence(capability, build, cap):
    assert choose_modes("auto", V3, 256, safe_caps(SimpleNamespace(**build), capability)) == DeepEPModes(
        True, cap
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("normal", {"hosts": pods(1, 6)}, "--ep-size to be one of 2, 4, 8, .* not 6"),
        ("normal", {"hosts": pods(2, 2)}, "in one pod, or 8 in each, not 4 in 2"),
        ("normal", {"hosts": pods(1, 2)}, "at most 128 experts on a rank, not 144"),
        ("normal", {"hidden": 2880}, "that 256 divides, not 2880"),
        ("low_latency", {"hosts": pods(3, 4)}, "below 8 or a multiple of it, not 12"),
        ("low_latency", {"top_k": 12}, "at most 11 experts for a token, not 12"),
        ("low_latency", {"slots": 1056}, "at most 1024 experts, with the redundant ones, not 1056"),
        ("auto", {"hidden": 64}, "normal mode needs .*; DeepEP's low_latency mode needs .* 2048, "),
    ],
)
def test_a_limit_is_refused_by_name(name, changes, message):
    with pytest.raises(ConfigurationError, match=f"--deepep-mode {name} cannot work: .*{message}"):
        choose_modes(name, V3._replace(**changes), 64, LOW_LATENCY_CAPS)
