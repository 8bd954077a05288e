"""Seeded LoRA adapters, which PEFT writes and is the reference for."""

import shutil
from functools import cache

import peft
import torch
import transformers

from tests.support.models.checkpoints import load_reference, reference

EVERYWHERE = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}


def write_adapter(folder, model, seed, **settings):
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(load_reference(model), peft.LoraConfig(init_lora_weights=False, **settings))
    adapted.save_pretrained(folder)
    return str(folder)


def write_merged(folder, adapter, model):
    """Writes an adapter for a vision model's decoder, and the model into which PEFT has merged it."""
    torch.manual_seed(0)
    settings = peft.LoraConfig(init_lora_weights=False, target_modules=".*(language_model|text_model).*_proj")
    adapted = peft.get_peft_model(transformers.AutoModelForImageTextToText.from_pretrained(model), settings)
    adapted.save_pretrained(adapter)
    adapted.merge_and_unload().save_pretrained(shutil.copytree(model, folder))
    return str(folder)


@cache
def with_adapter(model, adapter):
    return (
        peft.PeftModel.from_pretrained(load_reference(model), adapter).eval() if adapter else reference(model)
    )


@torch.inference_mode()
def assert_logits_match_peft(model, adapters, chosen, prompts, outputs, logits):
    for number, prompt, output, ours in zip(chosen, prompts, outputs, logits, strict=True):
        adapted = with_adapter(model, [None, *adapters][number])
        theirs = adapted(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]
        torch.testing.assert_close(ours, theirs, atol=3e-4, rtol=0)
        assert output == theirs.argmax(-1).tolist()
