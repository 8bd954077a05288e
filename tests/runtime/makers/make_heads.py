"""Write the model and the EAGLE-3 heads in `speculators/` with that library. None of Baton's code takes part.

Each head has `drafts.json`: the model's greedy `tokens`, and the head's logits by step, token and its own id.
At step s and token t, it has the model's states up to t, its own s guesses, and the tokens up to t + 1 + s.

    pip install --no-deps --target LIBS speculators==0.9.0 hs-connectors==0.9.0 loguru pydantic-settings \
        python-dotenv datasets pyarrow pandas dill multiprocess xxhash pytz python-dateutil
    PYTHONPATH=LIBS python tests/runtime/makers/make_heads.py
"""

import contextlib
import json
import shutil
from pathlib import Path

import torch
import transformers
from speculators import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.models.utils import resolve_target_layer_ids
from speculators.proposals.greedy import GreedyTokenProposalConfig

PROMPT, COUNT, VOCAB = [3, 14, 15, 9, 2, 6], 10, 24
SHAPE = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2,
         "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 64}  # fmt: skip
WINDOW = {"sliding_window": 4, "use_sliding_window": True, "layer_types": ["sliding_attention"]}
# The layer's family and settings, the head's settings, and the steps to record.
HEADS = {
    "residual": ("Llama", {}, {"norm_before_residual": True, "draft_vocab_size": 8}, 3),
    "qwen3": (
        "Qwen3",
        {},
        {"fc_norm": True, "norm_output": True, "eagle_aux_hidden_state_layer_ids": [0, 1, 5, 6]},
        3,
    ),
    # What its trainer makes by default. In training, the window stays behind after the first step.
    "window": (
        "Llama",
        WINDOW,
        {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True, "draft_vocab_size": 8},
        1,
    ),
}


def seeded(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.normal_(*(1, 0.3) if weight.dim() == 1 else (0, 1.5 / weight.shape[1] ** 0.5))
    return module.eval()


def write_head(folder, model, tokens, family, layer, settings, steps):
    own = {"num_hidden_layers": 1, "rope_theta": 50.0, "attn_implementation": "eager"}
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=getattr(transformers, f"{family}Config")(**SHAPE, **own, **layer),
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=steps)],
            default_proposal_method="greedy",
            verifier=VerifierConfig.from_pretrained("model"),
        ),
        **{"draft_vocab_size": VOCAB} | settings,
    )
    head, kept, logits = seeded(Eagle3DraftModel(config)), torch.arange(VOCAB) % 3 == 1, []
    head.load_vocab_mappings(kept, kept.nonzero()[:, 0] - torch.arange(kept.sum()))
    head.save_pretrained(folder)
    states = model(tokens[:, :-1], output_hidden_states=True).hidden_states
    taps = resolve_target_layer_ids(config.eagle_aux_hidden_state_layer_ids, "model")
    head.lm_head.register_forward_hook(lambda *call: logits.append(call[2][0].double().round(decimals=5)))
    following = tokens[:, 1:]
    head(
        torch.cat([states[tap] for tap in taps], -1), following, torch.zeros_like(following), ttt_steps=steps
    )
    ids = (kept.nonzero()[:, 0] if head.use_draft_vocab else torch.arange(VOCAB)).tolist()
    drafts = {"tokens": tokens[0].tolist(), "ids": ids, "logits": torch.stack(logits).tolist()}
    (folder / "drafts.json").write_text(json.dumps(drafts))


if __name__ == "__main__":
    shutil.rmtree(root := Path(__file__).parent / "speculators", ignore_errors=True)
    root.mkdir()
    with torch.no_grad(), contextlib.chdir(root):
        model = seeded(transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, num_hidden_layers=7)))
        model.save_pretrained("model")
        tokens = model.generate(
            torch.tensor([PROMPT]), max_new_tokens=COUNT, do_sample=False, eos_token_id=-1
        )
        for name, kind in HEADS.items():
            write_head(Path(name), model, tokens, *kind)
        for file in [*Path().glob("*/*.py"), *Path().glob("*/generation_config.json")]:
            file.unlink()
