"""From logits to tokens: logits processors, grammars, the sampler and logprobs."""
