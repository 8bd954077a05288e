"""Serving a skewed load while experts move."""

import torch

from baton_runtime.protocol.messages import SamplingParams
from tests.support.models.checkpoints import random_prompts, reference
from tests.support.runners.moe_ranks import balances, record_balances

STREAMED = 10


@torch.inference_mode()
def assert_balancing_changes_no_token(ranks, model, **options):
    """Two streams decode while long prompts bring the load. Returns the first and the last balance."""
    options |= {"chunked_prefill_size": 256, "max_total_tokens": 4096, "max_running_requests": 4}
    replica = ranks.load(model, eplb_rebalance_num_iterations=4, **{"ep_num_redundant_experts": 4} | options)
    replica.inspect(record_balances)
    prompts = random_prompts(5, 9, *[250] * 10 * replica.topology.dp_size)
    counts = [STREAMED] * 2 + [1] * (len(prompts) - 2)
    answers = replica.serve([(p, [], SamplingParams(n)) for p, n in zip(prompts, counts, strict=True)])
    steps, *others = replica.inspect(balances)
    print(*steps, sep="\n")
    for prompt, count, answer in zip(prompts, counts, answers, strict=True):
        fed = torch.tensor([prompt + answer.tokens[:-1]])
        assert answer.tokens == reference(model)(fed, logits_to_keep=count).logits[0].argmax(1).tolist()
    assert all(other == steps for other in others)
    assert steps[1].moves == 0 < steps[STREAMED - 2].moves
    return steps[2], steps[-1]
