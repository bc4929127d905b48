"""The ops on Triton kernels: recorded for each bucket of tokens, and replayed as CUDA graphs.

The buffers are the reference's, in a padded layout, so that each op can be checked against it.
"""

import bisect
import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from octavo_kernels.gpu import attention, experts, mamba, matmul, rotary, rowwise, sample
from octavo_kernels.gpu.check import Slots, Written, disagreement
from octavo_kernels.gpu.launch import Bucket, Card, Launch
from octavo_kernels.ops import (
    GROUP,
    Batch,
    Gate,
    KernelCheckError,
    Recurrence,
    Replay,
    Routing,
    Rows,
    Sampling,
)
from octavo_kernels.reference import Cache, Layout, ReferenceOps, Weight

Call = Callable[[], None]
Launcher = Callable[..., list[Launch]]  # takes a Bucket, then the op's own arguments
_UNBOUNDED = 1 << 30


class TritonOps(ReferenceOps):
    optimized = batch_invariant = compiles_at_runtime = True
    compute_dtype: torch.dtype | None = torch.bfloat16

    def __init__(
        self, name: str, device: torch.device, graphs: bool = True, card: Card | None = None
    ) -> None:
        fp8 = name == "triton-fp8"
        super().__init__(device, Layout(GROUP, torch.bfloat16, torch.bfloat16, fp8))
        self.name, self.card = name, card or Card.of(device)
        self.reference = ReferenceOps(device, self.layout)
        self.graphs = graphs and device.type == "cuda"
        self._scratch = torch.empty(0, dtype=torch.uint8, device=device)
        self._tokens = _UNBOUNDED
        self._recording: list[Call] | None = None
        self._checked: set[Hashable] | None = None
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

    def record(self, calls: Call, most: int) -> Replay:
        buckets = sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})
        if self._checked is not None:
            return functools.partial(self._check_buckets, calls, buckets, set())
        # The largest goes first, so that the others share its scratch memory.
        replays = [self._freeze(self.calls_of(calls, tokens)) for tokens in reversed(buckets)][::-1]
        return lambda tokens: replays[bisect.bisect_left(buckets, tokens)]()

    def calls_of(self, calls: Call, tokens: int) -> list[Call]:
        """The launches that `calls` comes to in one bucket."""
        recorded: list[Call] = []
        self._recording = recorded
        try:
            self._in_bucket(calls, tokens)
        finally:
            self._recording = None
        return recorded

    def embed(self, out: Rows, table: Weight, ids: Tensor, drawn: Tensor) -> None:
        self._run(rowwise.embed, [out], out, table, ids, drawn)

    def gather(self, out: Rows, x: Rows, index: Tensor) -> None:
        self._run(rowwise.gather, [out], out, x, index)

    def norm(
        self,
        out: Rows,
        residual: Rows,
        delta: Rows | None,
        weight: Tensor,
        eps: float,
        gain: float = 1.0,
    ) -> None:
        self._run(rowwise.norm, [out, residual], out, residual, delta, weight, eps, gain)

    def scale(self, rows: Rows, factor: float, cap: float = 0.0) -> None:
        self._run(rowwise.scale, [rows], rows, factor, cap)

    def combine(self, out: Rows, x: Rows, delta: Rows, gate: Gate) -> None:
        self._run(rowwise.combine, [out], out, x, delta, gate)

    def linear(self, out: Rows, x: Rows, weight: Weight, routing: Routing | None = None) -> None:
        self._run(matmul.linear, [out], out, x, weight, routing)

    def route(self, routing: Routing, logits: Rows, normalize: bool) -> None:
        self._run(experts.route, [routing], routing, logits, normalize)

    def mix(
        self, out: Rows, routed: Rows, routing: Routing, shared: Rows | None, logits: Rows
    ) -> None:
        self._run(experts.mix, [out], out, routed, routing, shared, logits)

    def angles(self, out: Rows, positions: Tensor, frequencies: Tensor, amplitude: float) -> None:
        self._run(rotary.angles, [out], out, positions, frequencies, amplitude)

    def rotary(
        self,
        qkv: Rows,
        angles: Rows | None,
        head_norms: tuple[Tensor, Tensor] | None,
        eps: float,
        cache: Cache,
        batch: Batch,
    ) -> None:
        self._run(rotary.rotary, [qkv, cache], qkv, angles, head_norms, eps, cache, batch)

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

    def convolve(
        self, out: Rows, projected: Rows, layer: Recurrence, states: Tensor, batch: Batch
    ) -> None:
        written: list[Written] = [out, Slots(states, layer, batch)]
        self._run(mamba.convolve, written, out, projected, layer, states, batch)

    def scan(
        self,
        out: Rows,
        projected: Rows,
        convolved: Rows,
        layer: Recurrence,
        states: Tensor,
        batch: Batch,
    ) -> None:
        written: list[Written] = [out, Slots(states, layer, batch)]
        self._run(mamba.scan, written, out, projected, convolved, layer, states, batch)

    def sample(self, out: Tensor, logits: Rows, sampling: Sampling) -> None:
        self._run(sample.sample, [Rows(out[:, None], 1, logits.count)], out, logits, sampling)

    def edit(self, rows: Rows, call: Callable[[Tensor], None]) -> None:
        self._queue([functools.partial(rows.edit, call, self._tokens)])

    def _run(self, launcher: Launcher, written: Sequence[Written], *arguments: Any) -> None:
        bucket = Bucket(self._tokens, self.card, self.layout.fp8_operands, self._take_scratch)
        plan = functools.partial(launcher, bucket, *arguments)
        if self._checked is None:
            return self._queue(plan())
        op = launcher.__name__
        reference = functools.partial(getattr(self.reference, op), *arguments)
        return self._check(op, plan, reference, written, self._checked)

    def _queue(self, calls: Sequence[Call]) -> None:
        if self._recording is None:
            return _run_all(calls)
        return self._recording.extend(calls)

    def _check(
        self,
        op: str,
        plan: Callable[[], list[Launch]],
        reference: Call,
        written: Sequence[Written],
        checked: set[Hashable],
    ) -> None:
        if self._failure:
            raise self._failure
        try:
            launches = plan()
            # The first step finds only zeros in the slots, so each bucket checks them anew.
            recurrent = any(isinstance(each, Slots) for each in written)
            case = *(launch.variant for launch in launches), recurrent and self._tokens
            if case in checked:
                return _run_all(launches)
            checked.add(case)
            reason = disagreement(functools.partial(_run_all, launches), reference, written)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # from Triton's compiler, ptxas or the driver
            reason = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
        if reason:
            message = f"the Triton kernel for {op} failed its check ({reason})"
            self._failure = KernelCheckError(message)
            raise self._failure
        return None

    def _check_buckets(self, calls: Call, buckets: list[int], done: set[int], tokens: int) -> None:
        """Any bucket serves a smaller step too, so a few small steps check them all."""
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

    def _freeze(self, calls: list[Call]) -> Call:
        run = functools.partial(_run_all, calls)
        if self.device.type == "cuda":
            run()  # compiles and loads each kernel, which neither a capture nor a request should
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
