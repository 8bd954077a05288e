"""The comparison of Baton's draft tokens with those of draft models that the `speculators` library wrote."""

import json
from dataclasses import replace

import torch

from baton_runtime.protocol.messages import SamplingParams
from tests.support.paths import FIXTURES
from tests.support.runners.in_process import generate, load_runner
from tests.support.runners.speculation import with_depths

FOLDER = FIXTURES / "makers/speculators"
MODEL, DRAFT_MODELS = FOLDER / "model", ["residual", "qwen3", "window"]
OPTIONS = {"page_size": 4, "chunked_prefill_size": 4, "max_total_tokens": 64, "max_running_requests": 2}
PROMPT_LENGTH = 6


def load_with_draft_model(draft, algorithm="EAGLE3", **options):
    drafting = {"speculative_algorithm": algorithm, "speculative_draft_model_path": str(draft)}
    return load_runner(MODEL, **OPTIONS, **drafting, **options)


def assert_drafts_like_speculators(runner, name, atol=1e-4):
    """As in that library's forward pass, each draft step is given the target model's own token."""
    made = json.loads((FOLDER / name / "drafts.json").read_text())
    tokens, theirs, propose, seen = made["tokens"], torch.tensor(made["logits"]), runner.drafter.propose, []

    def forced(round):
        last = int(round.positions[0, 0])

        def draw(logits, positions):
            if (position := int(positions[0])) < len(
                tokens
            ) - 2:  # places beyond the end repeat that position
                seen.append((position - last, last - 1, logits[0].cpu()))
            return positions.new_tensor([tokens[position + 1]])

        return propose(replace(round, draw=draw))

    runner.drafter.propose, count = forced, len(tokens) - PROMPT_LENGTH
    outputs = generate(
        runner, [tokens[:PROMPT_LENGTH]], SamplingParams(count), with_depths(runner.limits, len(theirs))
    )
    assert outputs == [tokens[PROMPT_LENGTH:]] and len(seen) > 3
    assert {step for step, _, _ in seen} == set(range(len(theirs)))
    for step, token, ours in seen:
        torch.testing.assert_close(ours[made["ids"]], theirs[step, token], atol=atol, rtol=0)
        assert ours.isfinite().sum() == len(made["ids"])
