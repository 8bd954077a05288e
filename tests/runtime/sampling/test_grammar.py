"""Grammars in a real runner, with SmolLM2's tokenizer and a small seeded model that knows no JSON."""

import json
import re
import threading

import jsonschema_rs
import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer

from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.options import EngineOptions
from baton_runtime.protocol.messages import SamplingParams
from baton_runtime.sampling import grammar as grammars
from tests.support.models.checkpoints import SMOLLM, write_checkpoint
from tests.support.runners.in_process import DEVICE, generate, load_runner, serve

EOS = 2
PATTERN = "[a-f]{9}-[0-9]{12}"
REGEX = f"start: /{PATTERN}/"
SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer", "minimum": 3, "maximum": 99}, "pet": {"enum": ["猫", "dog"]}},
    "required": ["age", "pet"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.fixture(scope="module")
def files():
    return read_tokenizer_files(Checkpoint(SMOLLM, None), EngineOptions())


@pytest.fixture(scope="module")
def runner(tmp_path_factory, files):
    # More ids than the tokenizer has, and not a whole number of mask words, as in many checkpoints.
    model = write_checkpoint(tmp_path_factory.mktemp("wide"), vocab_size=49152 + 21)
    return load_runner(model, DEVICE, tokenizer=files, dtype="float32", max_total_tokens=128, page_size=4)


@pytest.fixture(scope="module")
def text(files):
    return Tokenizer.from_str(files.tokenizer).decode


def under(grammar, seed=0, **settings):
    return SamplingParams(60, 1.0, seed=seed, stop_token_ids=(EOS,), grammar=grammar, **settings)


def test_each_output_follows_its_own_grammar_and_resumes_alike(runner, text):
    sources = [REGEX, f"start: %json {json.dumps(SCHEMA)}"] * 4
    requests = [([9 + seed], [], under(source, seed)) for seed, source in enumerate(sources)]
    outputs = [answer.tokens for answer in serve(runner, requests)]
    assert all(output[-1] == EOS for output in outputs)
    assert all(re.fullmatch(PATTERN, text(output)) for output in outputs[::2])
    pets = [json.loads(text(output)) for output in outputs[1::2]]
    assert all(3 <= pet["age"] <= 99 and pet["pet"] in ("猫", "dog") for pet in pets)

    halves = [(prompt, out[:5], params) for (prompt, _, params), out in zip(requests, outputs, strict=True)]
    assert [answer.tokens for answer in serve(runner, halves)] == [output[5:] for output in outputs]


@pytest.mark.parametrize(
    "costly",
    [
        {
            "properties": {f"p{n}": {"const": n} for n in range(800)},
            "additionalProperties": False,
            "type": "object",
        },
        {"type": "integer", "multipleOf": 100_003, "minimum": 10**7, "maximum": 10**9},
        {"type": "string", "pattern": "a.{20}b", "maxLength": 40},
    ],
    ids=["optional-properties", "multiple", "pattern"],
)
def test_a_schema_that_outgrows_the_usual_limits_in_the_middle_is_followed_to_its_end(runner, text, costly):
    schema = {"type": "array", "prefixItems": [{"const": 1}, costly], "minItems": 2, "maxItems": 2}
    source = f"start: %json {json.dumps({**schema, 'x-guidance': SCHEMA['x-guidance']})}"
    (answer,) = serve(runner, [([9], [], replace(under(source), max_tokens=120))])
    assert not answer.failure and jsonschema_rs.is_valid(schema, json.loads(text(answer.tokens)))


def test_a_grammar_that_must_end_does_so_before_min_tokens(runner, text):
    (output,) = generate(runner, [[9]], under('start: "a"', min_tokens=20))
    assert (text(output), output[-1]) == ("a", EOS)


@pytest.mark.parametrize("stuck", ["_compile", "_step_together"])
def test_others_finish_while_a_grammar_is_stuck_and_its_output_is_unchanged(runner, monkeypatch, stuck):
    requests = [([9], [], under(REGEX)), ([8], [], SamplingParams(40))]
    monkeypatch.setattr(grammars, "PATIENCE_SECONDS", 60)
    expected = [answer.tokens for answer in serve(runner, requests)]
    monkeypatch.undo()
    other_finished, work, waits = threading.Event(), getattr(grammars.Grammars, stuck), []

    def only_later(*arguments):
        waits.append(other_finished.wait(60))
        work(*arguments)

    monkeypatch.setattr(grammars.Grammars, stuck, only_later)
    answers = serve(runner, requests, on_finish=other_finished.set)
    assert [answer.tokens for answer in answers] == expected
    assert waits and all(waits)


@pytest.mark.parametrize("prompt", [[9], [9, 8, 7]])
def test_the_model_does_not_run_while_its_only_request_waits_for_a_grammar(runner, monkeypatch, prompt):
    expected = generate(runner, [prompt], under(REGEX))
    compile_now, launch, forwards = grammars.Grammars._compile, runner.execute_model, []
    released, before_release = threading.Event(), []

    def counted_launch(step):
        if not released.is_set():
            before_release.append(len(forwards))
        if len(before_release) == 10:
            released.set()
        return launch(step)

    monkeypatch.setattr(
        grammars.Grammars, "_compile", lambda *given: released.wait(60) and compile_now(*given)
    )
    monkeypatch.setattr(runner, "execute_model", counted_launch)
    with runner.model.register_forward_hook(lambda *_: forwards.append(1)):
        assert generate(runner, [prompt], under(REGEX)) == expected
    assert before_release[-1] <= 1  # the prompt's own pass


def test_a_broken_grammar_fails_its_own_request_only(runner, text):
    requests = [([9], [], under("start: /(/")), ([9], [5], under(REGEX)), ([9], [], under(REGEX))]
    broken, astray, fine = serve(runner, requests)
    assert (broken.tokens, broken.failure.code, astray.failure.code) == ([], "grammar", "grammar")
    assert broken.failure.message.endswith("this worker cannot apply it")
    assert re.fullmatch(PATTERN, text(fine.tokens))
