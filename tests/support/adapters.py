"""Seeded LoRA adapters, which PEFT writes and is the reference for."""

from functools import cache

import peft
import torch

from tests.support.checkpoints import load_reference, reference

EVERYWHERE = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}


def write_adapter(folder, model, seed, **settings):
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(load_reference(model), peft.LoraConfig(init_lora_weights=False, **settings))
    adapted.save_pretrained(folder)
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
