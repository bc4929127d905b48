"""From logits to tokens: the logits processors, structured output, the sampler and logprobs."""
