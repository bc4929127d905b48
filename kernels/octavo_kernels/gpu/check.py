"""The start-up check's comparisons: an op's kernels with the reference, and with each other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from octavo_kernels.gpu.attention import planner_of
from octavo_kernels.gpu.launch import GpuSpec
from octavo_kernels.ops import FP8, Batch, Routing, Rows
from octavo_kernels.quantization import dequantize
from octavo_kernels.reference import Cache


@dataclass(frozen=True)
class StateSlots:
    """The recurrent states that a step stores. Only these are copied: all may take gigabytes."""

    states: Tensor
    batch: Batch

    @property
    def live(self) -> Tensor:
        assert self.batch.state_stores is not None
        rows = int(self.batch.row_starts[int(self.batch.sequences)])
        slots = self.batch.state_stores[:rows].long()
        return slots[slots >= 0]


Output = Rows | Routing | Cache | StateSlots

# Relative errors of a row, by norm. One last bit of bfloat16 can change an FP8 value by an eighth.
_TOLERANCE, _FP8_TOLERANCE = 0.02, 0.1
# The share of sampled ids that may differ: float32 and float64 may cut top_p one token apart.
_SAMPLE_TOLERANCE = 0.1


def outputs_of(op: str, arguments: Sequence[Any]) -> list[Output]:
    """Lists what an op writes: its first argument, and for a few ops one more."""
    match op, arguments:
        case "rms_norm", (out, residual, *_):
            return [out, residual]
        case "rotary", (qkv, *_, cache, _, _):
            return [qkv, cache]
        case "norm_and_gate", (out, *_):
            return [out.rows]
        case "causal_conv1d" | "selective_scan" | "gated_delta_rule", (out, *_, states, batch):
            return [out, StateSlots(states, batch)]
        case "sample", (ids, logits, _):
            return [Rows(ids[:, None], 1, logits.count)]
    return [arguments[0]]


def disagreement(
    kernels: Callable[[], None], reference: Callable[[], None], outputs: Sequence[Output]
) -> str | None:
    """Describes how the kernels' outputs differ from the reference's, or None if they agree.

    Both start from the same contents of `outputs`, and the reference's result is left there.
    """
    parts = [part for each in outputs for part in _written_parts(each)]
    before = [tensor[index].clone() for tensor, index in parts]
    kernels()
    found = [view.clone() for each in outputs for view, _ in _views(each)]
    for (tensor, index), saved in zip(parts, before, strict=True):
        tensor[index] = saved
    reference()
    expected = [pair for each in outputs for pair in _views(each)]
    for result, (wanted, tolerance) in zip(found, expected, strict=True):
        if not (error := _error(result, wanted)) <= tolerance:
            return f"its result is {error:.1%} away from the reference's"
    return None


def unequal_bits(
    kernels: Callable[[], None], others: Sequence[Callable[[], None]], out: Rows
) -> str | None:
    """Says how other launches of the same op change `out`, or returns None if no bit changes."""

    def result(call: Callable[[], None]) -> Tensor:
        out.live.fill_(math.nan)  # or a launch that wrote nothing would agree
        call()
        return out.live.nan_to_num()

    if not others:
        return None
    expected = result(kernels)
    for other in others:
        if changed := int((result(other) != expected).sum()):
            return f"{changed} of {expected.numel()} values depend on the size of the batch"
    return None


def with_work_list(
    gpu: GpuSpec,
    out: Rows,
    cache: Cache,
    batch: Batch,
    window: int,
    longest_whole: float | None = None,
) -> Batch:
    """Plans attention for a batch that is on the device already. This waits for the device."""
    planner, sequences = planner_of(gpu, out, cache, batch, window), int(batch.sequences)
    arrays = batch.row_starts[: sequences + 1], batch.positions, batch.table_starts
    row_starts, positions, table_starts = (each.cpu().numpy() for each in arrays)
    ends = None if batch.ends is None else batch.ends.cpu().numpy()
    planned = planner.plan(row_starts, positions, table_starts, longest_whole, ends=ends)
    work = torch.from_numpy(planned)
    return replace(batch, work_lists={planner.shape: work.to(batch.tables.device)})


def other_work_lists(
    gpu: GpuSpec, out: Rows, qkv: Rows, cache: Cache, batch: Batch, window: int, *rest: object
) -> list[Sequence[Any]]:
    """Returns attention's arguments twice more: with every context split, and with none."""
    batches = (with_work_list(gpu, out, cache, batch, window, keys) for keys in (0, math.inf))
    return [(out, qkv, cache, each, window, *rest) for each in batches]


def _written_parts(output: Output) -> list[tuple[Tensor, Tensor | EllipsisType]]:
    """Lists what to restore between the two runs: tensors, each with an index into it."""
    if isinstance(output, StateSlots):
        return [(output.states, output.live)]
    tensors = [field for field in vars(output).values() if isinstance(field, Tensor)]
    return [(tensor.view(torch.uint8), ...) for tensor in tensors if tensor.dim()]  # not a count


def _views(output: Output) -> list[tuple[Tensor, float]]:
    """Lists the tensors to compare, each with its tolerance."""
    match output:
        case Rows(data, _, _, _, codes, scales):
            rows = len(output.live)
            views = [(data[:rows], _TOLERANCE if data.is_floating_point() else _SAMPLE_TOLERANCE)]
            if rows and codes is not None and scales is not None:
                views.append((dequantize(codes[:rows], scales[:rows]), _FP8_TOLERANCE))
            return views
        case Routing():
            exact: list[tuple[Tensor, float]] = [(output.expert_ids, 0), (output.sorted_pairs, 0)]
            return [*exact, (output.weights[None], _TOLERANCE)]
        case Cache(data):
            tolerance = _FP8_TOLERANCE if data.dtype == FP8 else _TOLERANCE
            return [(data.float().flatten(0, 2).flatten(1), tolerance)]
        case StateSlots(states):
            return [(states[output.live], _TOLERANCE)]


def _error(found: Tensor, expected: Tensor) -> float:
    """Returns the worst row's relative error, or for integers the share that differ."""
    if not expected.numel():
        return 0
    if not expected.is_floating_point():
        return float((found != expected).double().mean())
    finite = expected.isfinite().all(1)  # a model may overflow, whatever runs it
    found, expected = found.double(), expected.double()
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(errors.where(finite, 0).max())
