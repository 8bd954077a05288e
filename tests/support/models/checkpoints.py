"""Small seeded checkpoints, and transformers as the reference for them."""

import json
import random
import re
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCAB = 512
LEARNED_BUFFERS = ("correction_bias", "layer_scalar")
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_checkpoint(folder, family="Qwen3", seed=0, shard_size="1GB", **changes):
    """Weights are large enough that every token depends on the whole context. Token 17 is the word "t17"."""
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**SHAPE | changes)
    model = seed_weights(auto_class(config).from_config(config))
    model.save_pretrained(folder, max_shard_size=shard_size)
    write_word_tokenizer(folder)
    return str(folder)


def write_word_tokenizer(folder):
    words = Tokenizer(models.WordLevel({f"t{i}": i for i in range(VOCAB)}, "t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template).save_pretrained(
        folder
    )


def auto_class(config):
    """transformers lists some decoders only among the models that take images."""
    is_listed = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_listed else transformers.AutoModelForImageTextToText


def seed_weights(model):
    learned = [(name, b) for name, b in model.named_buffers() if name.endswith(LEARNED_BUFFERS)]
    for name, weight in [*model.named_parameters(), *learned]:
        spread = 0.3 if weight.dim() == 1 else 1.5 / weight.shape[-1] ** 0.5
        weight.data.normal_(1 if "norm" in name or "scalar" in name else 0, spread)
        if name.endswith("A_log"):  # some heads forget within a token, and others remember hundreds
            weight.data.copy_(torch.linspace(-5, 0.5, weight.numel()).view_as(weight) + weight / 3)
    for module in model.modules():
        if re.fullmatch(r"Qwen3(Next|_5|_5Moe)RMSNorm", type(module).__name__):  # it adds 1 to its weights
            module.weight.data -= 1
    return model


def edit_config(folder, drop=(), **changes):
    path = Path(folder) / "config.json"
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(config | changes))


def random_prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(VOCAB), k=length) for length in lengths]


@torch.inference_mode()
def assert_logits_match(model, prompts, outputs, logits, atol=2e-4):
    for prompt, output, ours in zip(prompts, outputs, logits, strict=True):
        theirs = reference(model)(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
        torch.testing.assert_close(ours.cpu(), theirs, atol=atol, rtol=0)
        assert output == theirs.argmax(-1).tolist()


@torch.inference_mode()
def relative_errors(model, prompts, outputs, logits, cache=lambda: None):
    """Of each step's logits, for an engine that rounds more than transformers does.

    The cache goes by position, because transformers has renamed that argument.
    """
    theirs = torch.cat(
        [
            reference(model)(torch.tensor([prompt + output[:-1]]), None, None, cache()).logits[
                0, len(prompt) - 1 :
            ]
            for prompt, output in zip(prompts, outputs, strict=True)
        ]
    )
    return (torch.cat(logits).cpu() - theirs).norm(dim=1) / theirs.norm(dim=1)


@cache
def reference(model):
    return load_reference(model)


def load_reference(model):
    """Some releases of transformers attend with SDPA even to a model with a cap on scores, and so drop it."""
    config = transformers.AutoConfig.from_pretrained(model)
    attention = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    # By default, transformers looks for kernels on the Hub.
    return (
        auto_class(config).from_pretrained(model, dtype=torch.float32, use_kernels=False, **attention).eval()
    )


@torch.inference_mode()
def greedy(model, prompt, count):
    """The `count` tokens that follow `prompt`, past any end of sequence."""
    settings = transformers.GenerationConfig(
        max_new_tokens=count, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    ids = torch.tensor([prompt])
    return (
        reference(model)
        .generate(ids, settings, attention_mask=torch.ones_like(ids))[0, len(prompt) :]
        .tolist()
    )


def ids_of(text):
    return [int(word[1:]) for word in text.split()]
