"""Stage 2: a whole engine on random weights, against the reference, against itself, and timed."""

import random
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.common import step_timing
from benchmarks.gpu.plan import Plan
from benchmarks.gpu.results import Results
from benchmarks.gpu.timing import measure_limits, release_memory
from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.scheduler import Scheduler
from octavo.engine.startup.build import build_engine
from octavo.engine.startup.memory_estimate import QUANTIZED_BYTES
from octavo.engine.types import Request
from octavo.models.config import parse_config
from octavo.models.loader.source import ModelSource
from octavo_kernels import available
from octavo_kernels.gpu.gemm.tiles import GemmShape
from octavo_kernels.gpu.ops import TritonOps
from octavo_kernels.ops import ceil_div
from tests.support.engines import logits_of
from tests.support.logits import logits_at_each_position
from tests.support.model_shapes import RandomTensors

# Of the logits, by norm. The reference keeps float32 activations, and unrelated logits give 1.4.
_MAX_ERROR = 0.3


def run(plan: Plan, results: Results) -> None:
    limits = measure_limits(plan.peak_size, "triton-fp8" in available("cuda"))
    results.update(limits=asdict(limits))
    for name in plan.engine_shapes:
        raw = _fitting_layers(plan.shape(name), plan)
        with results.attempt(f"{name} in octavo"):
            check_and_time(name, raw, plan, results)
        release_memory()
        with results.attempt(f"{name} in transformers"):
            _time_transformers(name, raw, plan, results)
        release_memory()


def check_and_time(
    name: str, raw: dict[str, Any], plan: Plan, results: Results, quantization: str = "fp8"
) -> None:
    engine, config = _build(raw, plan, quantization=quantization), parse_config(raw)
    ops = engine.runner.ops
    assert isinstance(ops, TritonOps)
    results.add("engines", shape=name, layers=len(config.layers), kernels=ops.name)
    for shape, agrees in (ops.scaled_mm_probes or {}).items():
        assert isinstance(shape, GemmShape)
        results.add("scaled_mm_probes", gemm=shape.key, same_bits=agrees)
    ids = random.Random(0).choices(range(config.vocab_size), k=plan.check_prompt)
    found = logits_at_each_position(engine, ids)
    with results.attempt(f"{name}: equal bits"):
        _check_bits(name, engine, ids, plan, results)

    timer = step_timing.Octavo(engine, plan.steps)
    mixed = [plan.long_context] + [plan.context] * (plan.batches[-2] - 1)
    for contexts in [*([plan.context] * batch for batch in plan.batches), mixed]:
        with results.attempt(f"{name}: decode of {len(contexts)} streams"):
            sizes = {"streams": len(contexts), "longest": max(contexts)}
            moved = step_timing.decode_bytes(config, contexts, QUANTIZED_BYTES[quantization])
            results.add(
                "decode", shape=name, **sizes, bytes=moved, seconds=timer.decode_mixed(contexts)
            )
    flops, seconds = step_timing.prefill_flops(config, plan.prompt), timer.prefill(plan.prompt)
    results.add("prefill", shape=name, tokens=plan.prompt, flops=flops, seconds=seconds)

    del engine, ops, timer
    release_memory()
    blocks = ceil_div(len(ids), plan.block_size)
    small = {"num_blocks": blocks, "max_model_len": len(ids)}
    reference = _build(raw, plan, kernels="reference", quantization=quantization, **small)
    expected = logits_at_each_position(reference, ids)
    error = float(((found - expected).norm(dim=1) / expected.norm(dim=1)).median())
    results.check(f"{name}: logits near the reference's", error < _MAX_ERROR, f"{error:.1%} away")


def _check_bits(name: str, engine: Engine, ids: list[int], plan: Plan, results: Results) -> None:
    """Compares one request's logits alone, in batches, in small chunks and after a preemption."""
    tokens, runtime = 3 * plan.block_size, engine.runtime
    target = Request("target", ids, SamplingParams(tokens, top_p=0.9, seed=1))

    def with_scheduler(blocks: int, **changes: Any) -> Engine:
        limits = replace(engine.scheduler.limits, **changes)
        return Engine(engine.runner, Scheduler(limits, blocks), runtime, overlap=True)

    def check(case: str, logits: Tensor, happened: bool = True) -> None:
        detail = f"{int((logits != alone).sum())} logits differ" if happened else "did not happen"
        results.check(f"{name}: equal bits {case}", happened and logits.equal(alone), detail)

    alone, _ = logits_of(engine, target)
    for batch in plan.batches[1:]:
        others = [
            Request(str(i), ids[: 1 + i % len(ids)], SamplingParams(2 * tokens, seed=i))
            for i in range(batch - 1)
        ]
        check(f"among {batch} streams", logits_of(engine, *others, target)[0])
    chunk = ceil_div(len(ids), 7)
    chunked = with_scheduler(runtime.num_blocks, max_tokens=chunk, max_sequences=1)
    check(f"in chunks of {chunk} tokens", logits_of(chunked, target)[0])
    # The pool holds both prompts, but not both answers.
    crowded = with_scheduler(2 * ceil_div(len(ids), plan.block_size) + 2)
    logits, output = logits_of(crowded, replace(target, id="first", priority=-1), target)
    check("after a preemption", logits, output.preemptions > 0)


def _time_transformers(name: str, raw: dict[str, Any], plan: Plan, results: Results) -> None:
    timer = step_timing.Transformers(raw, "cuda", plan.steps)
    results.add("transformers", shape=name, streams=0, seconds=timer.prefill(plan.prompt))
    for batch in plan.batches:
        seconds = timer.decode(batch, plan.context)
        results.add("transformers", shape=name, streams=batch, seconds=seconds)


def _build(raw: dict[str, Any], plan: Plan, **changes: Any) -> Engine:
    config = parse_config(raw)
    settings = EngineConfig(
        ModelSource("random"),
        device="cuda",
        disable_speculation=True,
        disable_prefix_caching=True,
        block_size=plan.block_size,
        max_model_len=plan.long_context + plan.prompt // 2 + 3 * plan.block_size,
        max_num_seqs=plan.batches[-1],
        max_num_batched_tokens=plan.step_tokens,
    )
    # With experts, weak layers keep tokens apart. Otherwise all would take the same experts.
    tensors = RandomTensors("cuda", 0.3 if config.experts else 1)
    return build_engine(replace(settings, **changes), config, tensors)


def _fitting_layers(raw: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """Returns the config with as many of its layers as transformers has the memory for."""
    room = min(plan.weight_bytes, torch.cuda.mem_get_info()[1] * 3 // 4)
    while raw["num_hidden_layers"] > 1 and 2 * parse_config(raw).parameters > room:
        raw = raw | {"num_hidden_layers": raw["num_hidden_layers"] - 1}
    return raw
