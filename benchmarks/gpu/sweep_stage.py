"""Stage 5: times single kernels beside torch's: the GEMM's tiles, attention, and the small ones."""

import math
import time

import torch
from torch import Tensor
from torch.nn import functional

import octavo_kernels
from benchmarks.gpu.gemm_sweep import GemmSweep, projections
from benchmarks.gpu.inputs import copies_of, integers, normal, paged_step, random_rows
from benchmarks.gpu.plan import Mix, Plan
from benchmarks.gpu.results import Results
from benchmarks.gpu.timing import Call, in_turn, seconds_each
from octavo.models.config import ModelConfig, parse_config
from octavo_kernels.gpu.check import with_work_list
from octavo_kernels.gpu.ops import TritonOps
from octavo_kernels.ops import Precision, Sampling
from tests.support.model_shapes import SHAPES

_SPARE_SECONDS = 20  # before the stage's deadline, in which no further bucket is begun
_LATER_SECONDS = 45  # the most for the later buckets, since the tests are worth more
# The longest context that is left whole, for the planner's own choice and the two extremes.
_WORK_LISTS = {"planned": None, "all_split": 0, "none_split": math.inf}


def run(plan: Plan, results: Results) -> None:
    ops = octavo_kernels.create("cuda", 1)
    assert isinstance(ops, TritonOps)
    sweeps = {each: GemmSweep(ops, each, plan) for each in projections(plan)}

    def sweep_gemms(tokens: int) -> None:
        for each, sweep in sweeps.items():
            with results.attempt(f"{each.shape}: {each.name} of {tokens} tokens"):
                sweep.run(tokens, results)

    for tokens in plan.first_buckets:
        sweep_gemms(tokens)
    configs = {name: parse_config(plan.shape(name)) for name in SHAPES}
    for name, config in configs.items():
        for mix in plan.attention_mixes:
            with results.attempt(f"{name}: attention over {mix}"):
                results.add("attention", shape=name, **_time_attention(ops, config, mix, plan))
    for tokens in plan.batches[0], plan.batches[-1]:
        for case in _norm_case, _rotary_case, _sample_case:
            with results.attempt(f"{case.__name__} of {tokens} tokens"):
                kernel, ours, peer = case(ops, next(iter(configs.values())), tokens)
                times = {"seconds": seconds_each([ours]), "peer_seconds": seconds_each([peer])}
                results.add("small_kernels", kernel=kernel, tokens=tokens, **times)
    deadline = min(plan.deadline - _SPARE_SECONDS, time.monotonic() + _LATER_SECONDS)
    for tokens in plan.later_buckets:
        if time.monotonic() < deadline:
            sweep_gemms(tokens)
        else:
            results.add("skipped", tokens=tokens)


def _time_attention(ops: TritonOps, config: ModelConfig, mix: Mix, plan: Plan) -> dict[str, object]:
    """Times paged attention with its quantisation, and unpaged SDPA with a call for each length."""
    rows, width = sum(count * new for count, new, _ in mix), config.heads * config.head_dim
    qkv = random_rows(ops, rows, config.qkv_width, Precision.HALF)
    out = random_rows(ops, rows, width, Precision.GEMM_INPUT)
    moved = 4 * sum(count * end for count, _, end in mix) * config.kv_heads * config.head_dim
    steps = [paged_step(ops, config, mix) for _ in copies_of(moved, plan)]
    row: dict[str, object] = {"mix": mix, "bytes": moved}
    for name, keys in _WORK_LISTS.items():
        planned = [(c, with_work_list(ops.gpu, out, c, batch, 0, keys)) for c, batch in steps]
        calls = [_launches(ops, rows, "attention", out, qkv, *each, 0) for each in planned]
        row[f"{name}_seconds"] = seconds_each(calls)

    def sdpa(count: int, new: int, end: int) -> Call:
        queries = normal(ops, count, config.heads, new, config.head_dim)
        keys, values = normal(ops, 2, count, config.kv_heads, end, config.head_dim)
        return lambda: functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=new > 1, enable_gqa=True
        )

    peer = [in_turn([sdpa(*group) for group in mix]) for _ in steps]
    return row | {"peer_seconds": seconds_each(peer)}


def _norm_case(ops: TritonOps, config: ModelConfig, tokens: int) -> tuple[str, Call, Call]:
    hidden, kinds = config.hidden_size, (Precision.FULL, Precision.HALF, Precision.GEMM_INPUT)
    residual, delta, out = (random_rows(ops, tokens, hidden, kind) for kind in kinds)
    weight, (x, y) = ops.vector(torch.ones(hidden)), normal(ops, 2, tokens, hidden)
    ours = _launches(ops, tokens, "rms_norm", out, residual, delta, weight, 1e-5)
    return "add and RMSNorm", ours, lambda: functional.rms_norm(x + y, [hidden], x[0], 1e-5)


def _rotary_case(ops: TritonOps, config: ModelConfig, tokens: int) -> tuple[str, Call, Call]:
    qkv = random_rows(ops, tokens, config.qkv_width, Precision.HALF)
    angles = random_rows(ops, tokens, config.head_dim)
    angles.data.fill_(0.5**0.5)
    paged = paged_step(ops, config, [(1, tokens, tokens)])
    ours = _launches(ops, tokens, "rotary", qkv, angles, None, 1e-5, *paged)
    x = normal(ops, tokens, config.heads + config.kv_heads, config.head_dim)
    return "RoPE", ours, lambda: x * x[:, :1] + x.roll(config.head_dim // 2, 2) * x[:, 1:2]


def _sample_case(ops: TritonOps, config: ModelConfig, tokens: int) -> tuple[str, Call, Call]:
    logits, index = random_rows(ops, tokens, config.vocab_size), integers(ops, torch.arange(tokens))
    logits.data.mul_(3)
    ones, live = torch.ones(tokens, device=ops.device), logits.live
    sampling = Sampling(0.7 * ones, 0.9 * ones, 0 * index, index.long())

    def by_sorting() -> Tensor:
        shares, ids = (live / 0.7).softmax(1).sort(descending=True)
        shares *= shares.cumsum(1) - shares < 0.9
        return ids.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(1, True))

    return "sample", _launches(ops, tokens, "sample", index.clone(), logits, sampling), by_sorting


def _launches(ops: TritonOps, tokens: int, op: str, *arguments: object) -> Call:
    return in_turn(ops.calls_of(lambda: getattr(ops, op)(*arguments), tokens))
