"""Each way in which checkpoints store a tokenizer and its templates, against transformers."""

import base64
import io
import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiktoken
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers

from baton_runtime.api.errors import ApiError
from baton_runtime.api.model import ModelFrontend
from baton_runtime.checkpoint import tokenizer_build
from baton_runtime.checkpoint.files import Checkpoint
from baton_runtime.checkpoint.tokenizer_files import read_tokenizer_files
from baton_runtime.options import ConfigurationError, EngineOptions
from baton_runtime.sampling.grammar import Grammars
from tests.support.api.plans import chat, completion
from tests.support.api.vocabularies import smol_folder

SENTENCES = ["[INST] Hello there [/INST] Hi Bye", "the user asks 12345 things,  then goes"] * 9
TURNS = [("user", "Hello there"), ("assistant", "Hi"), ("user", "Bye  12345")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "f", "description": "é <b>", "parameters": PARAMETERS}}]
INST = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}{% endfor %}"
)
PLAIN = "  {% set turns = messages %}\n{% for m in turns %}{{ m.content }}{{ eos_token }}{% endfor %}  \n"
TOOL_USE = (
    "\n{% macro show(tool) %}{{ tool | tojson(false, 1) }}{{ pad_token }}{% endmacro %}"
    "{{ show(tools[0]) }}<tool_call>{{ messages[-1].content }}\n\n"
)
LLAMA = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "chat_template": INST}
VOCAB = 50_000


def write(folder, files):
    for name, content in ({"config.json": {"model_type": "llama"}} | files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (folder / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return folder


def llama_2() -> str:
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    trainer = trainers.BpeTrainer(special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator(" ".join(SENTENCES).split(), trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer.to_str()


def sentencepiece() -> bytes:
    from sentencepiece import SentencePieceTrainer

    settings = {"vocab_size": 320, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
    SentencePieceTrainer.train(
        sentence_iterator=iter(SENTENCES), model_writer=(out := io.BytesIO()), **settings
    )
    return out.getvalue()


def small_byte_level() -> dict:
    """SmolLM2's first tokens, which build in no time."""
    whole = json.loads((smol_folder() / "tokenizer.json").read_text())
    model = whole["model"]
    model["vocab"] = {name: token for name, token in model["vocab"].items() if token < 2000}
    model["merges"] = [pair for pair in model["merges"][:2000] if pair.replace(" ", "") in model["vocab"]]
    return whole


def smol(**settings) -> dict:
    config = json.loads((smol_folder() / "tokenizer_config.json").read_text())
    return {"tokenizer.json": small_byte_level(), "tokenizer_config.json": config | settings}


def only_in_the_config() -> dict:
    files = smol(chat_template="<|image_pad|>{{ messages[0].content }}<|plain|>")
    for token, name in enumerate(["<|image_pad|>", "<|plain|>"], 2000):
        entry = {"content": name, "special": token == 2000, "normalized": False}
        files["tokenizer_config.json"]["added_tokens_decoder"][str(token)] = entry
    return files | {"config.json": {"model_type": "qwen2"}}


def vocabulary_and_merges() -> dict:
    model = small_byte_level()["model"]
    return {
        "config.json": {"model_type": "qwen2"},
        "vocab.json": model["vocab"],
        "merges.txt": "\n".join(["#version: 0.2", *model["merges"], ""]),
        "added_tokens.json": {"<|end|>": 2000},
        "special_tokens_map.json": {"eos_token": "<|end|>"},
        "chat_template.jinja": PLAIN,
    }


NAMED = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": TOOL_USE}]
LAYOUTS = {
    "a token only in the config": only_in_the_config,
    "legacy": lambda: {"tokenizer.json": llama_2(), "tokenizer_config.json": LLAMA | {"legacy": True}},
    "not legacy": lambda: {"tokenizer.json": llama_2(), "tokenizer_config.json": LLAMA | {"legacy": False}},
    "flags beside a tokenizer.json": lambda: smol(add_bos_token=True, add_eos_token=True),
    "sentencepiece alone": lambda: {
        "tokenizer.model": sentencepiece(),
        "tokenizer_config.json": LLAMA | {"add_bos_token": True, "add_eos_token": True},
    },
    "vocabulary and merges": vocabulary_and_merges,
    "named templates": lambda: smol(chat_template=NAMED),
    "templates in files": lambda: (
        smol() | {"chat_template.jinja": PLAIN, "additional_chat_templates/tool_use.jinja": TOOL_USE}
    ),
    "tokens of the model's own": lambda: smol(
        extra_special_tokens={"boi_token": "<reponame>", "opener": "<filename>"},
        chat_template="{{ boi_token }}{{ opener }}{{ unk_token }}{{ sep_token is defined }}",
    ),
    "special tokens that are split": lambda: smol(split_special_tokens=True),
}


def files_of(folder):
    return read_tokenizer_files(Checkpoint(str(folder), None), EngineOptions())


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    import transformers  # noqa: F401  # so that most of these tests start no process

    monkeypatch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_prompts_have_the_ids_that_transformers_gives(layout, tmp_path):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(write(tmp_path, LAYOUTS[layout]()))
    model = ModelFrontend(files_of(tmp_path), VOCAB)
    for tools in [None, TOOLS] if isinstance(reference.chat_template, dict) else [None]:
        expected = reference.apply_chat_template(
            MESSAGES, tools, add_generation_prompt=True, return_dict=False
        )
        assert chat(model, [999], messages=MESSAGES, tools=tools).choices[0].prompt == expected
    text = f" Hello{reference.eos_token}there  12345<|image_pad|><|plain|>"
    ids = completion(model, [999], prompt=text).choices[0].prompt
    assert ids == reference.encode(text)
    assert model.decode(ids).strip() == reference.decode(ids).strip()
    assert model.eos == (reference.eos_token_id,)


@pytest.mark.parametrize("kind", ["kimi_linear", "kimi_k2"])
def test_kimis_vocabulary_splits_text_and_numbers_its_added_tokens_as_moonshots_code_does(tmp_path, kind):
    """Each merge but the last crosses a place where Kimi splits text, and GPT-4 does not."""
    merges = [b"\xada", b"a\xe4", b"lW", b"el"]
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + merges)}
    named = {"[BOS]": 260, "[EOS]": 261, "<|tool_call_begin|>": 273, "[PAD]": 515}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            i: {"content": name, "special": "|" not in name} for name, i in named.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    lines = b"".join(b"%b %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
    files = {"config.json": {"model_type": kind}, "tokenizer_config.json": settings, "tiktoken.model": lines}
    model = ModelFrontend(files_of(write(tmp_path, files)), VOCAB)
    theirs = tiktoken.Encoding(
        "kimi", pat_str=tokenizer_build.KIMI_SPLIT, mergeable_ranks=ranks, special_tokens=named
    )
    text = "中a中 helWorld's 12345\n\n  é<|tool_call_begin|>[PAD]"
    ids = completion(model, [999], prompt=text).choices[0].prompt
    assert ids == theirs.encode(text, allowed_special="all")
    assert [token for token in ids if token > 255] == [259, 273, 515] and model.eos == (261,)


def test_a_template_that_is_only_for_tools_says_so(tmp_path):
    model = ModelFrontend(files_of(write(tmp_path, smol(chat_template=NAMED[1:]))), VOCAB)
    assert chat(model, [999], tools=TOOLS).choices
    with pytest.raises(ApiError, match="only for requests that have tools"):
        chat(model)


@pytest.mark.parametrize("vocab_size", [2002, 2001])
def test_grammars_know_the_added_tokens_that_the_model_has_logits_for(tmp_path, vocab_size):
    limits = SimpleNamespace(vocab_size=vocab_size, max_running=1)
    grammar = Grammars(files_of(write(tmp_path, only_in_the_config())), limits).start(
        "start: <|image_pad|>", []
    )
    grammar.job.result()
    assert not grammar.error and grammar.mask[2000 // 32] == 1 << 2000 % 32


def test_a_checkpoints_code_never_runs(tmp_path):
    code = {"own.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    files = smol(tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]})
    assert files_of(write(tmp_path, files | code)).eos_token_ids == (2,)
    (tmp_path / "tokenizer.json").rename(tmp_path / "tiktoken.model")
    with pytest.raises(ConfigurationError, match="needs the checkpoint's own code"):
        files_of(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_worker_builds_the_same_files_without_importing_transformers_or_torch(tmp_path, cache):
    expected = files_of(write(tmp_path, only_in_the_config()))
    shutil.rmtree(cache)
    program = (
        "import sys; from baton_runtime.checkpoint.tokenizer_files import *;"
        f"files = read_tokenizer_files(Checkpoint({str(tmp_path)!r}, None), EngineOptions());"
        "assert not {'torch', 'transformers'} & set(sys.modules); print(ascii(files))"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert result.stdout.strip() == ascii(expected), result.stderr


def test_a_tokenizer_is_built_again_only_if_its_files_change_or_its_copy_is_damaged(
    tmp_path, cache, monkeypatch
):
    builds, build = [], tokenizer_build.build
    monkeypatch.setattr(tokenizer_build, "build", lambda folder: builds.append(folder) or build(folder))
    first = files_of(write(tmp_path, smol()))
    write(tmp_path, {"config.json": {"model_type": "llama", "hidden_size": 64}})
    assert (files_of(tmp_path), len(builds)) == (first, 1)
    (entry,) = cache.glob("baton/tokenizers/*")
    entry.write_bytes(entry.read_bytes()[:-9])
    assert (files_of(tmp_path), len(builds)) == (first, 2)
    entry.write_bytes(entry.read_bytes().replace(b"<reponame>", b"<repogame>"))
    assert (files_of(tmp_path), len(builds)) == (first, 3)
    assert files_of(write(tmp_path, smol(eos_token="<|endoftext|>"))).eos_token_ids == (0,)
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # no folder can be made there
    assert files_of(write(tmp_path, smol())) == first


def test_a_temporary_folder_that_cannot_be_made_is_no_fault_of_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    with pytest.raises(RuntimeError, match="in a temporary folder failed"):
        files_of(write(tmp_path, smol()))


def test_end_tokens_may_be_in_the_text_config_and_lie_within_the_models_vocabulary(tmp_path):
    config = {"model_type": "llama", "text_config": {"eos_token_id": [5, 6], "vocab_size": 2000}}
    files = smol(eos_token="<|in no vocabulary|>") | {"config.json": config}
    assert files_of(write(tmp_path, files)).eos_token_ids == (5, 6)


def test_harmonys_call_token_ends_a_response_though_no_config_lists_it(tmp_path):
    files = smol(chat_template="{{ messages[0].content }}<|call|>")
    files["tokenizer_config.json"]["added_tokens_decoder"]["2000"] = {"content": "<|call|>", "special": True}
    assert files_of(write(tmp_path, files)).eos_token_ids == (2, 2000)
