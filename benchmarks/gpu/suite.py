"""Times the Triton kernels against torch's, and whole steps against transformers, on one GPU.

python -m benchmarks.gpu.suite [--only kernels|steps] [--shapes NAME...] [--smoke]

It uses random weights, and needs no network, Ray or pydantic.
"""

import argparse
import gc
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
import triton

import octavo_kernels
from benchmarks.common.arguments import make_parser
from benchmarks.gpu import steps
from benchmarks.gpu.kernels import Cases, Limits, measure_limits, seconds
from octavo.engine.config import EngineConfig
from octavo.engine.startup.build import build_engine
from octavo.models.config import parse_config
from octavo.models.loader.source import ModelSource
from octavo_kernels.gpu.ops import TritonOps

SHAPES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    },
}


@dataclass(frozen=True)
class Plan:
    """The sizes to measure at."""

    device: str = "cuda"
    batches: tuple[int, ...] = 1, 4, 16, 64, 256
    context: int = 512
    prompt: int = 8192
    step_tokens: int = 2048
    steps: int = 20
    cold_bytes: int = 256 << 20  # several times any card's L2
    weight_bytes: int = 20 << 30  # the most for transformers, which sets the layers of both


# For --smoke: sizes so small that Triton's interpreter can run them.
_SMOKE_PLAN = Plan(batches=(1, 2), context=2, prompt=4, step_tokens=4, steps=1, cold_bytes=1)
_SMOKE_SHAPE = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "moe_intermediate_size": 16,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 8,
}


def report_kernels(ops: TritonOps, raw: dict[str, Any], plan: Plan, limits: Limits) -> None:
    """Prints a table of each kernel's time against torch's, for the model config `raw`."""
    few, some, many = plan.batches[0], plan.batches[-2], plan.batches[-1]
    contexts = [(n, 1, plan.context) for n in (few, some, many)]
    contexts += [(few, 1, plan.prompt), (1, plan.prompt, plan.prompt)]
    print("\n| kernel | µs | of bandwidth | TFLOP/s | peer | its µs | speed-up |")
    print("|---|--:|--:|--:|---|--:|--:|")
    cases = Cases(ops, parse_config(raw), plan.cold_bytes)
    for case in cases.every([few, some, many, plan.step_tokens], contexts):
        ours, theirs = seconds(case.ours, ops.device), seconds(case.theirs, ops.device)
        print(
            f"| {case.name} | {1e6 * ours:.1f} | {case.moved / ours / limits.bytes_per_second:.0%} "
            f"| {case.flops / ours / 1e12:.0f} | {case.peer} | {1e6 * theirs:.1f} "
            f"| {theirs / ours:.2f} |",
            flush=True,
        )


def report_steps(kernels: str, raw: dict[str, Any], plan: Plan, limits: Limits) -> None:
    """Prints a table of decode and prefill steps, with as many layers as fit in memory."""
    layers = raw["num_hidden_layers"]
    while (
        layers > 1
        and 2 * parse_config(raw | {"num_hidden_layers": layers}).parameters > plan.weight_bytes
    ):
        layers -= 1
    print(f"\nSteps with {layers} of {raw['num_hidden_layers']} layers", flush=True)
    raw = raw | {"num_hidden_layers": layers}
    config = parse_config(raw)
    settings = EngineConfig(
        ModelSource("random"),
        device=plan.device,
        kernels=kernels,
        disable_speculation=True,
        max_num_seqs=plan.batches[-1],
        max_num_batched_tokens=plan.step_tokens,
    )
    engine = build_engine(settings, config, steps.RandomTensors(plan.device))
    ours = _measure(steps.Octavo(engine, plan.steps), plan)
    del engine
    _release()
    theirs = _measure(steps.Transformers(raw, plan.device, plan.steps), plan)

    print("\n| step | ms | tokens/s | of the limit | transformers, ms | speed-up |")
    print("|---|--:|--:|--:|--:|--:|")
    least = [
        steps.decode_bytes(config, n, plan.context) / limits.bytes_per_second for n in plan.batches
    ]
    rows = [(f"decode, batch {n} at {plan.context}", n, "bandwidth") for n in plan.batches]
    least.append(steps.prefill_flops(config, plan.prompt) / (limits.fp8_flops or limits.bf16_flops))
    rows.append((f"prefill, {plan.prompt} tokens", plan.prompt, "peak"))
    for (name, tokens, limit), floor, mine, peer in zip(rows, least, ours, theirs, strict=True):
        print(
            f"| {name} | {1e3 * mine:.2f} | {tokens / mine:.0f} | {floor / mine:.0%} of {limit} "
            f"| {1e3 * peer:.1f} | {peer / mine:.2f} |"
        )


def _measure(system: steps.Octavo | steps.Transformers, plan: Plan) -> list[float]:
    """Returns the seconds of each decode batch, then of the prefill. NaN means out of memory."""

    def attempt(measure: Callable[..., float], *sizes: int) -> float:
        try:
            return measure(*sizes)
        except torch.OutOfMemoryError:
            return math.nan

    prefill = attempt(system.prefill, plan.prompt)
    return [*(attempt(system.decode, batch, plan.context) for batch in plan.batches), prefill]


def _release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def report(ops: TritonOps, plan: Plan, limits: Limits, arguments: argparse.Namespace) -> None:
    """Prints the tables that the command line asks for, for each model shape."""
    for name in arguments.shapes:
        raw, config = SHAPES[name], parse_config(SHAPES[name])
        # A lone token reads one FP8 byte of each active parameter, except in the embedding table.
        active = steps.decode_bytes(config, 1, 0) + config.vocab_size * config.hidden_size
        print(
            f"\n## {name}: {config.parameters / 1e9:.1f} B parameters, {active / 1e9:.1f} B active"
        )
        if arguments.smoke:
            raw = raw | _SMOKE_SHAPE
        if arguments.only != "steps":
            report_kernels(ops, raw, plan, limits)
            _release()
        if arguments.only != "kernels":
            report_steps(ops.name, raw, plan, limits)
            _release()


def smoke_test(arguments: argparse.Namespace) -> None:
    """Runs everything at tiny sizes. With no GPU, that needs TRITON_INTERPRET=1."""
    if torch.cuda.is_available():
        device, kernels = "cuda", None
    else:
        device, kernels = "cpu", "triton-fp8"
    ops = octavo_kernels.create(device, 1, kernels)
    assert isinstance(ops, TritonOps)
    report(ops, replace(_SMOKE_PLAN, device=device), measure_limits(ops, 32), arguments)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", choices=["kernels", "steps"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument(
        "--smoke", action="store_true", help="only check that it runs, at tiny sizes"
    )
    arguments = parser.parse_args()
    if arguments.smoke:
        smoke_test(arguments)
        return
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    ops = octavo_kernels.create("cuda", 1)
    if not isinstance(ops, TritonOps):
        parser.error("the Triton kernels need compute capability 8.0 or later")
    card = torch.cuda.get_device_properties(0)
    plan = Plan(weight_bytes=min(Plan.weight_bytes, card.total_memory * 3 // 4))
    limits = measure_limits(ops)
    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (torch, triton, transformers))
    print(f"{card.name}, {ops.name}, {versions}")
    print(
        f"{limits.bytes_per_second / 1e12:.2f} TB/s, {limits.bf16_flops / 1e12:.0f} TFLOP/s in "
        f"bf16, {(limits.fp8_flops or 0) / 1e12:.0f} in FP8"
    )
    report(ops, plan, limits, arguments)


if __name__ == "__main__":
    main()
