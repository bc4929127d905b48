"""Implements the ops with Triton kernels, recorded for each bucket and replayed as CUDA graphs.

The buffers are the reference's, in a padded layout, so that each op can be checked against it.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo_kernels.gpu import attention, gemm, mamba, moe, rope, rowwise, sample
from octavo_kernels.gpu.check import MambaSlots, Output, disagreement
from octavo_kernels.gpu.launch import Bucket, GpuSpec, Launch
from octavo_kernels.ops import (
    GROUP,
    Batch,
    Gate,
    KernelCheckError,
    MambaParams,
    Replay,
    Routing,
    Rows,
    Sampling,
)
from octavo_kernels.reference import Cache, Layout, ReferenceOps, Weight

Call = Callable[[], None]
Launcher = Callable[..., list[Launch]]  # takes a Bucket, then the op's own arguments
_UNBOUNDED = 1 << 30  # the bucket of an op that is called outside any recording


class TritonOps(ReferenceOps):
    """The `Ops` of an NVIDIA GPU. It inherits allocation and packing from the reference."""

    optimized = batch_invariant = compiles_at_runtime = True
    compute_dtype: torch.dtype | None = torch.bfloat16

    def __init__(
        self, name: str, device: torch.device, graphs: bool = True, gpu: GpuSpec | None = None
    ) -> None:
        fp8 = name == "triton-fp8"
        super().__init__(device, Layout(GROUP, torch.bfloat16, torch.bfloat16, fp8))
        self.name, self.gpu = name, gpu or GpuSpec.of(device)
        self.reference = ReferenceOps(device, self.layout)
        self.graphs = graphs and device.type == "cuda"
        self._scratch = torch.empty(0, dtype=torch.uint8, device=device)
        self._tokens = _UNBOUNDED
        self._recording: list[Call] | None = None
        self._checked: set[object] | None = None  # the variants seen, within `checking`
        self._failure: KernelCheckError | None = None

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Compares each kernel variant that runs within, once, with the reference.

        A failure is raised again on exit, since code that probes a model catches every error.
        """
        self._checked = set()
        try:
            yield
        finally:
            self._checked = None
            if self._failure:
                raise self._failure

    def record(self, calls: Call, max_tokens: int) -> Replay:
        """Captures `calls` once for each bucket: the powers of two, and `max_tokens`."""
        powers = range(max_tokens.bit_length() + 1)
        buckets = sorted({min(1 << power, max_tokens) for power in powers})
        if self._checked is not None:
            return functools.partial(self._check_buckets, calls, buckets, set())
        # The largest goes first, so that the others share its scratch memory.
        replays = [self._capture(self.calls_of(calls, tokens)) for tokens in reversed(buckets)]
        replays.reverse()
        return lambda tokens: replays[bisect.bisect_left(buckets, tokens)]()

    def calls_of(self, calls: Call, tokens: int) -> list[Call]:
        """Returns the launches that `calls` makes in one bucket, without running them."""
        recorded: list[Call] = []
        self._recording = recorded
        try:
            self._in_bucket(calls, tokens)
        finally:
            self._recording = None
        return recorded

    def embed(self, out: Rows, table: Weight, ids: Tensor, sampled: Tensor) -> None:
        self._run(rowwise.embed, [out], out, table, ids, sampled)

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None:
        self._run(rowwise.gather, [out], out, x, index)

    def rms_norm(
        self,
        out: Rows,
        residual: Rows,
        delta: Rows | None,
        weight: Tensor,
        eps: float,
        gain: float = 1.0,
    ) -> None:
        self._run(rowwise.rms_norm, [out, residual], out, residual, delta, weight, eps, gain)

    def scale(self, rows: Rows, factor: float, cap: float = 0.0) -> None:
        self._run(rowwise.scale, [rows], rows, factor, cap)

    def add_and_gate(self, out: Rows, x: Rows, delta: Rows, gate: Gate) -> None:
        self._run(rowwise.add_and_gate, [out], out, x, delta, gate)

    def linear(self, out: Rows, x: Rows, weight: Weight, routing: Routing | None = None) -> None:
        self._run(gemm.linear, [out], out, x, weight, routing)

    def moe_route(self, routing: Routing, logits: Rows, normalize: bool) -> None:
        self._run(moe.moe_route, [routing], routing, logits, normalize)

    def moe_sum(
        self, out: Rows, routed: Rows, routing: Routing, shared: Rows | None, logits: Rows
    ) -> None:
        self._run(moe.moe_sum, [out], out, routed, routing, shared, logits)

    def rope_cos_sin(
        self, out: Rows, positions: Tensor, frequencies: Tensor, amplitude: float
    ) -> None:
        self._run(rope.rope_cos_sin, [out], out, positions, frequencies, amplitude)

    def rotary(
        self,
        qkv: Rows,
        cos_sin: Rows | None,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: Cache,
        batch: Batch,
    ) -> None:
        self._run(rope.rotary, [qkv, cache], qkv, cos_sin, head_norms, eps, cache, batch)

    def attention(
        self,
        out: Rows,
        qkv: Rows,
        cache: Cache,
        batch: Batch,
        window: int,
        scale: float | None = None,
        cap: float = 0.0,
    ) -> None:
        self._run(attention.attention, [out], out, qkv, cache, batch, window, scale, cap)

    def causal_conv1d(
        self, out: Rows, projected: Rows, layer: MambaParams, states: Tensor, batch: Batch
    ) -> None:
        outputs: list[Output] = [out, MambaSlots(states, layer, batch)]
        self._run(mamba.causal_conv1d, outputs, out, projected, layer, states, batch)

    def selective_scan(
        self,
        out: Rows,
        projected: Rows,
        convolved: Rows,
        layer: MambaParams,
        states: Tensor,
        batch: Batch,
    ) -> None:
        outputs: list[Output] = [out, MambaSlots(states, layer, batch)]
        self._run(mamba.selective_scan, outputs, out, projected, convolved, layer, states, batch)

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        self._run(sample.sample, [Rows(out[:, None], 1, logits.count)], out, logits, sampling)

    def edit(self, rows: Rows, call: Callable[[Tensor], None]) -> None:
        self._queue([functools.partial(rows.edit, call, self._tokens)])

    def _run(self, launcher: Launcher, outputs: Sequence[Output], *arguments: Any) -> None:
        """Runs or records one op's launches. Within `checking`, also compares its `outputs`."""
        bucket = Bucket(self._tokens, self.gpu, self.layout.fp8_operands, self._take_scratch)
        if self._checked is None:
            self._queue(launcher(bucket, *arguments))
            return
        if self._failure:
            raise self._failure
        op = launcher.__name__  # a launcher is named after its op
        reference = functools.partial(getattr(self.reference, op), *arguments)
        try:
            reason = self._check(launcher(bucket, *arguments), reference, outputs, self._checked)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # from Triton's compiler, ptxas or the driver
            last_line = str(error).strip().rpartition("\n")[2]
            reason = f"{type(error).__name__}: {last_line}"
        if reason:
            message = f"the Triton kernel for {op} failed its check ({reason})"
            self._failure = KernelCheckError(message)
            raise self._failure

    def _queue(self, calls: Sequence[Call]) -> None:
        if self._recording is None:
            _run_all(calls)
        else:
            self._recording.extend(calls)

    def _check(
        self, launches: list[Launch], reference: Call, outputs: Sequence[Output], seen: set[object]
    ) -> str | None:
        """Runs the launches. If their variants are new, says how they differ from the reference."""
        # The first step finds only zeros in the Mamba states, so each bucket checks them again.
        recurrent = any(isinstance(each, MambaSlots) for each in outputs)
        case = *(launch.variant for launch in launches), self._tokens if recurrent else None
        if case in seen:
            _run_all(launches)
            return None
        seen.add(case)
        return disagreement(functools.partial(_run_all, launches), reference, outputs)

    def _check_buckets(self, calls: Call, buckets: list[int], done: set[int], tokens: int) -> None:
        """Runs one step in each unchecked bucket that it fits, and last in its own.

        A bucket serves any smaller step too, so a few small steps check them all.
        """
        fitting = buckets[bisect.bisect_left(buckets, tokens) :]
        for bucket in reversed(fitting):
            if bucket not in done or bucket == fitting[0]:
                done.add(bucket)
                self._in_bucket(calls, bucket)

    def _in_bucket(self, calls: Call, tokens: int) -> None:
        self._tokens = tokens
        try:
            calls()
        finally:
            self._tokens = _UNBOUNDED

    def _capture(self, calls: list[Call]) -> Call:
        """Returns a function that runs the launches: as a CUDA graph, if graphs are on."""
        run = functools.partial(_run_all, calls)
        if self.device.type == "cuda":
            run()  # compiles and loads each kernel now, not during the capture or a request
        if not self.graphs:
            return run
        graph = torch.cuda.CUDAGraph()
        # Ray's threads may use CUDA meanwhile.
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            run()
        # The graph holds only the addresses of the tensors that `calls` keeps alive.
        return functools.partial(_replay, graph, calls)

    def _take_scratch(self, dtype: torch.dtype, count: int) -> Tensor:
        size = count * dtype.itemsize
        if size > len(self._scratch):
            self._scratch = self._zeros(torch.uint8, size)
        return self._scratch[:size].view(dtype)


def _run_all(calls: Sequence[Call]) -> None:
    for call in calls:
        call()


def _replay(graph: torch.cuda.CUDAGraph, calls: list[Call]) -> None:
    graph.replay()
