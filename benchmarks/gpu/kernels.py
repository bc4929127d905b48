"""Pairs each Triton kernel with its counterpart in torch, and measures the GPU's limits."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from octavo.models.config import ModelConfig
from octavo_kernels.gpu.ops import TritonOps
from octavo_kernels.ops import (
    FP8,
    Batch,
    CacheShape,
    Gate,
    Matrix,
    Precision,
    Rows,
    Sampling,
    ceil_div,
)

Call = Callable[[], object]
_BLOCK = 16


@dataclass(frozen=True)
class Limits:
    """The GPU's measured memory bandwidth and peak arithmetic rates."""

    bytes_per_second: float
    bf16_flops: float
    fp8_flops: float | None


@dataclass(frozen=True)
class Case:
    """One kernel at one size, as calls to ours and to torch's.

    Each of the calls has memory of its own, so that none finds its weights in L2.
    """

    name: str
    ours: list[Call]
    peer: str
    theirs: list[Call]
    moved: int  # the bytes that one call must read
    flops: int = 0


def seconds(calls: list[Call], device: torch.device) -> float:
    """Returns the median time of a call, replayed in a CUDA graph so that no launch is timed."""

    def run() -> None:
        for call in calls:
            call()

    run()
    if device.type != "cuda":
        return float("nan")  # the interpreter's time means nothing
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(4):
            run()
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / 4 / len(calls))
    return float(statistics.median(times))


def measure_limits(ops: TritonOps, size: int = 8192) -> Limits:
    """Measures bandwidth as the better of a read and a copy, and FLOP/s with cuBLAS."""
    device = ops.device
    memory = torch.ones(2, 4 * size * size, device=device)
    moves: list[Call] = [memory.sum, lambda: memory[0].copy_(memory[1])]
    bandwidth = memory.nbytes / min(seconds([move], device) for move in moves)
    a, b = torch.randn(2, size, size, device=device, dtype=torch.bfloat16)
    fp8 = None
    if ops.layout.fp8_operands:
        fp8 = 2 * size**3 / seconds([_scaled_mm(a.to(FP8), b.to(FP8))], device)
    return Limits(bandwidth, 2 * size**3 / seconds([lambda: a @ b.T], device), fp8)


class Cases:
    """Builds the cases for one model's shape. Each has `cold_bytes` of data to cycle through."""

    def __init__(self, ops: TritonOps, config: ModelConfig, cold_bytes: int) -> None:
        self.ops, self.config, self._cold_bytes = ops, config, cold_bytes

    def every(self, counts: list[int], contexts: list[tuple[int, int, int]]) -> Iterator[Case]:
        config, hidden = self.config, self.config.hidden_size
        for tokens in counts:
            yield self.linear("qkv", tokens, config.qkv_width, hidden)
            yield self.linear("output", tokens, hidden, config.heads * config.head_dim)
            if config.experts:
                yield self.experts(tokens)
            else:
                yield self.linear("gate and up", tokens, 2 * config.intermediate_size, hidden, True)
                yield self.linear("down", tokens, hidden, config.intermediate_size)
        for context in contexts:
            yield self.attention(*context)
        for tokens in counts[0], counts[-1]:
            yield self.norm(tokens)
            yield self.rotary(tokens)
        for tokens in counts[:2]:
            yield self.sample(tokens)

    def linear(
        self, name: str, tokens: int, outputs: int, inputs: int, gated: bool = False
    ) -> Case:
        x = self._rows(tokens, inputs, Precision.GEMM_INPUT)
        width = outputs // 2 if gated else outputs
        out = self._rows(tokens, width, Precision.GEMM_INPUT if gated else Precision.HALF)
        matrices = [self._matrix(outputs, inputs) for _ in self._copies(outputs * inputs)]
        gate = Gate.SILU if gated else Gate.NONE
        ours = [
            self._op(tokens, "linear", out, x, self.ops.weight([m], None, gate)) for m in matrices
        ]
        theirs = [self._product(x.live, matrix.values) for matrix in matrices]
        title, size = f"{name}, {tokens} x {inputs} x {outputs}", outputs * inputs
        return Case(title, ours, self._matmul_peer, theirs, size, 2 * tokens * size)

    def experts(self, tokens: int) -> Case:
        """Covers MoE routing and the gate and up projections. The peer is given the routing."""
        assert self.config.experts
        ops, hidden, config = self.ops, self.config.hidden_size, self.config.experts
        x, logits = (
            self._rows(tokens, hidden, Precision.GEMM_INPUT),
            self._rows(tokens, config.count),
        )
        out = ops.rows(tokens, config.size, x.count, Precision.GEMM_INPUT, config.top_k)
        routing = ops.routing(tokens, config.count, config.top_k)
        ops.reference.moe_route(routing, logits, True)
        shares = routing.expert_ids.bincount(minlength=config.count).tolist()
        size = 2 * config.size * hidden
        moved, ours, theirs = size * sum(map(bool, shares)), [], []
        for _ in self._copies(4 * moved):  # a copy holds the idle experts too
            matrices = [self._matrix(2 * config.size, hidden) for _ in shares]
            weight = ops.weight(matrices, None, Gate.SILU)
            linear = self._op(tokens, "linear", out, x, weight, routing)
            ours.append(_chain([self._op(tokens, "moe_route", routing, logits, True), linear]))
            each = zip(shares, matrices, strict=True)
            theirs.append(_chain([self._product(x.live[:n], m.values) for n, m in each if n]))
        flops = 2 * tokens * config.top_k * size
        peer = f"{self._matmul_peer} for each expert"
        return Case(f"experts, {tokens} tokens", ours, peer, theirs, moved, flops)

    def attention(self, sequences: int, tokens: int, context: int) -> Case:
        config, rows = self.config, sequences * tokens
        qkv = self._rows(rows, config.qkv_width, Precision.HALF)
        out = self._rows(rows, config.heads * config.head_dim, Precision.GEMM_INPUT)
        queries = self._random(sequences, config.heads, tokens, config.head_dim)
        moved = 4 * sequences * context * config.kv_heads * config.head_dim
        ours, theirs = [], []

        def sdpa(keys: Tensor, values: Tensor) -> Call:
            return lambda: functional.scaled_dot_product_attention(
                queries, keys, values, is_causal=tokens > 1, enable_gqa=True
            )

        for _ in self._copies(moved):
            ours.append(
                self._op(rows, "attention", out, qkv, *self._paged(sequences, tokens, context), 0)
            )
            theirs.append(
                sdpa(*self._random(2, sequences, config.kv_heads, context, config.head_dim))
            )
        flops = 2 * rows * (2 * context - tokens) * config.heads * config.head_dim
        title = f"attention, {sequences} x {tokens} tokens at {context}"
        return Case(title, ours, "SDPA, unpaged", theirs, moved, flops)

    def norm(self, tokens: int) -> Case:
        hidden = self.config.hidden_size
        residual, delta, out = (self._rows(tokens, hidden, kind) for kind in Precision)
        weight, (x, y) = self.ops.vector(torch.ones(hidden)), self._random(2, tokens, hidden)
        ours = self._op(tokens, "rms_norm", out, residual, delta, weight, 1e-5)
        theirs: Call = lambda: functional.rms_norm(x + y, [hidden], x[0], 1e-5)  # noqa: E731
        return Case(
            f"norm, {tokens} tokens", [ours], "add, rms_norm", [theirs], 6 * tokens * hidden
        )

    def rotary(self, tokens: int) -> Case:
        config = self.config
        qkv = self._rows(tokens, config.qkv_width, Precision.HALF)
        angles, paged = self._rows(tokens, config.head_dim), self._paged(1, tokens, tokens)
        angles.data.fill_(0.5**0.5)
        ours = self._op(tokens, "rotary", qkv, angles, None, 1e-5, *paged)
        x = self._random(tokens, config.heads + config.kv_heads, config.head_dim)
        theirs: Call = lambda: x * x[:, :1] + x.roll(config.head_dim // 2, 2) * x[:, 1:2]  # noqa: E731
        moved = 2 * tokens * config.qkv_width
        return Case(f"rotary, {tokens} tokens", [ours], "roll, multiply, add", [theirs], moved)

    def sample(self, tokens: int) -> Case:
        logits, index = self._rows(tokens, self.config.vocab_size), self._ints(torch.arange(tokens))
        logits.data.mul_(3)
        ones, live = torch.ones(tokens, device=self.ops.device), logits.live
        sampling = Sampling(0.7 * ones, 0.9 * ones, 0 * index, index.long())
        ours = self._op(tokens, "sample", index.clone(), logits, sampling)

        def by_sorting() -> Tensor:
            shares, ids = (live / 0.7).softmax(1).sort(descending=True)
            shares *= shares.cumsum(1) - shares < 0.9
            return ids.gather(1, (shares / torch.empty_like(shares).exponential_()).argmax(1, True))

        return Case(f"sample, {tokens} rows", [ours], "sort", [by_sorting], live.nbytes)

    @property
    def _matmul_peer(self) -> str:
        return "_scaled_mm" if self.ops.layout.fp8_operands else "bf16 matmul"

    def _product(self, x: Tensor, weight: Tensor) -> Call:
        if self.ops.layout.fp8_operands:
            return _scaled_mm(x.to(FP8).contiguous(), weight)
        wide = weight.bfloat16()
        return lambda: x @ wide.T

    def _op(self, tokens: int, name: str, *arguments: object) -> Call:
        return _chain(self.ops.calls_of(lambda: getattr(self.ops, name)(*arguments), tokens))

    def _paged(self, sequences: int, tokens: int, context: int) -> tuple[Any, Batch]:
        config, each = self.config, ceil_div(context, _BLOCK)
        shape = CacheShape(1, config.kv_heads, config.head_dim, _BLOCK, torch.bfloat16)
        (cache,) = self.ops.cache(shape, sequences * each)
        cache.data.normal_()
        tables, starts = torch.randperm(sequences * each), torch.arange(sequences + 1)
        positions = torch.arange(context - tokens, context)
        slots = tables.view(sequences, each)[:, positions // _BLOCK] * _BLOCK + positions % _BLOCK
        lists = starts[-1:], starts * tokens, positions.repeat(sequences), slots.flatten()
        fields: list[Any] = [*map(self._ints, (*lists, starts[:-1] * each, tables)), context]
        return cache, Batch(*fields)

    def _rows(self, tokens: int, width: int, kind: Precision = Precision.FULL) -> Rows:
        count = self._ints(torch.tensor([tokens]))
        rows = self.ops.rows(tokens, width, count, kind)
        source = Rows(self._random(tokens, width), width, count)
        self.ops.reference.gather(rows, source, self._ints(torch.arange(tokens)))
        return rows

    def _matrix(self, outputs: int, inputs: int) -> Matrix:
        scales = torch.full((outputs,), inputs**-0.5 / 100, device=self.ops.device)
        return Matrix((100 * self._random(outputs, inputs)).clamp(-448, 448).to(FP8), scales)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.ops.device, dtype=torch.bfloat16)

    def _ints(self, values: Tensor) -> Tensor:
        return values.to(self.ops.device, torch.int32, copy=True)

    def _copies(self, size: int) -> range:
        return range(min(64, ceil_div(self._cold_bytes, size)))


def _scaled_mm(x: Tensor, weight: Tensor) -> Call:
    """Returns torch's FP8 matmul in its fastest form, with one scale for each tensor."""
    one = torch.ones((), device=x.device)
    return lambda: torch._scaled_mm(x, weight.T, one, one, out_dtype=torch.bfloat16)


def _chain(calls: list[Any]) -> Call:
    return lambda: [call() for call in calls]
