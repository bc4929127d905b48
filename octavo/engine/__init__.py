"""The inference engine: continuous batching over a paged KV cache. Token ids in, token ids out.

    core.py             the engine's step: schedule, forward, sample
    scheduler.py        continuous batching, chunked prefill and preemption
    prefix_cache.py     automatic prefix caching, over the blocks of block_pool.py
    runner/             the forward pass
    sample/             logits processors, structured output, the sampler and logprobs
    spec_decode/        speculative decoding, by n-gram lookup or a draft model
    distributed/        tensor parallelism and its all-reduce
    startup/            builds an engine from its config

The engine is batch invariant: with the native kernels, a request's logits and tokens are the same
bit for bit in any batch, with any chunking, and after a cache hit or a preemption.
"""
