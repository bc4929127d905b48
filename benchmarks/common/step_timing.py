"""Times whole engine steps on random weights, in octavo and in transformers with bfloat16."""

import inspect
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

from octavo.engine.core import Engine
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Request
from octavo.models.config import ModelConfig


def decode_bytes(config: ModelConfig, contexts: list[int], bytes_each: float = 1) -> float:
    """Returns the bytes that a decode step must read, if experts are chosen uniformly."""
    weights = float(config.active_parameters)
    if experts := config.experts:
        touched = experts.count * (1 - (1 - experts.top_k / experts.count) ** len(contexts))
        each = (3 if config.gated_mlp else 2) * experts.size * config.hidden_size
        weights += sum(layer.sparse for layer in config.layers) * (touched - experts.top_k) * each
    cache = 2 * sum(map(config.kv_values, contexts))
    states = 8 * config.state_floats * len(contexts)  # float32, read and written
    return (weights + config.vocab_size * config.hidden_size) * bytes_each + cache + states


def prefill_flops(config: ModelConfig, tokens: int) -> float:
    attention = sum(
        c.heads * c.head_dim * min(tokens, 2 * c.window or tokens) for c in config.layers
    )
    return 2 * tokens * (config.active_parameters + attention)


class Octavo:
    """Times octavo's steps, with the scheduler and the sampler (temperature 0.7, top_p 0.9)."""

    def __init__(self, engine: Engine, steps: int) -> None:
        self._engine, self._steps, self._random = engine, steps, random.Random(0)

    def decode(self, batch: int, context: int) -> float:
        return self.decode_mixed([context] * batch)

    def decode_mixed(self, contexts: list[int]) -> float:
        names = self._add(contexts, 10**6)
        waiting = set(names)
        try:
            while waiting:
                waiting -= set(self._step())
            if len(self._engine.scheduler.running) < len(contexts):
                raise torch.OutOfMemoryError("the KV cache does not hold the batch")
            return median_seconds(self._step, self._steps)
        finally:
            for name in names:
                self._engine.abort(name)
            self._step()  # collects the step that is still on the device

    def prefill(self, tokens: int) -> float:
        def run() -> None:
            self._add([tokens], 1)
            while self._engine.busy:
                self._step()

        return median_seconds(run, min(self._steps, 3))

    def _add(self, lengths: list[int], max_tokens: int) -> list[str]:
        for seed, length in enumerate(lengths):
            prompt = self._random.choices(range(self._engine.runner.logits.width), k=length)
            request = Request(str(seed), prompt, SamplingParams(max_tokens, 0.7, 0.9, seed=seed))
            self._engine.check(request)
            self._engine.add(request)
        return list(map(str, range(len(lengths))))

    def _step(self) -> list[str]:
        outputs = self._engine.step()
        if errors := [output.error for output in outputs if output.error]:
            raise RuntimeError(errors[0])
        return [output.id for output in outputs]


class Transformers:
    """Times transformers' forward pass, with its default attention and cache, and an argmax."""

    def __init__(self, raw: dict[str, Any], device: str, steps: int) -> None:
        config = transformers.AutoConfig.for_model(**raw)
        with torch.device(device):
            model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.get_input_embeddings().weight.data.normal_()
        self._model, self._device, self._steps = model.eval(), device, steps

    @torch.inference_mode()
    def decode(self, batch: int, context: int) -> float:
        config = self._model.config
        cache = transformers.DynamicCache(config=config)
        shape = 2, batch, config.num_key_value_heads, context, config.head_dim
        for layer in range(config.num_hidden_layers):
            keys, values = torch.randn(shape, dtype=torch.bfloat16, device=self._device)
            cache.update(keys, values, layer)
        ids = torch.randint(config.vocab_size, (batch, 1), device=self._device)
        renamed = "cache" in inspect.signature(self._model.forward).parameters  # in later releases
        state = {"cache" if renamed else "past_key_values": cache}
        return median_seconds(lambda: self._next(ids, **state), self._steps)

    @torch.inference_mode()
    def prefill(self, tokens: int) -> float:
        ids = torch.randint(self._model.config.vocab_size, (1, tokens), device=self._device)
        return median_seconds(lambda: self._next(ids), min(self._steps, 3))

    def _next(self, ids: Tensor, **state: object) -> object:
        return self._model(ids, logits_to_keep=1, **state).logits.argmax(-1).tolist()


def median_seconds(call: Callable[[], object], count: int) -> float:
    """Returns the median time of `count` calls, after one more as a warm-up.

    Each call ends by reading tokens back from the device, so the host's clock is accurate.
    """
    times = []
    for _ in range(count + 1):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])
