"""Runs an op's kernels and the reference on the same inputs, and says how they differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType

import torch
from torch import Tensor

from octavo_kernels.ops import FP8, Batch, Recurrence, Routing, Rows
from octavo_kernels.reference import Cache
from octavo_kernels.rounding import dequantize


@dataclass(frozen=True)
class Slots:
    """A layer's states, of which only the batch's are copied: all of them may take gigabytes."""

    states: Tensor
    layer: Recurrence
    batch: Batch

    @property
    def live(self) -> Tensor:
        assert self.batch.state_slots is not None
        return self.batch.state_slots[: int(self.batch.sequences)].long()


Written = Rows | Routing | Cache | Slots

# Shares of a row's norm. A last bit of bfloat16 can move an FP8 code by an eighth.
_TOLERANCE, _FP8_TOLERANCE = 0.02, 0.1
# float32 and float64 may put the edge of top_p a token apart.
_STRAY_DRAWS = 0.1


def disagreement(
    kernels: Callable[[], None], reference: Callable[[], None], written: Sequence[Written]
) -> str | None:
    """How far the kernels are from the reference, if too far. Leaves the reference's result."""
    parts = [(t.view(torch.uint8), _index(each)) for each in written for t in _tensors(each)]
    before = [tensor[index].clone() for tensor, index in parts]
    kernels()
    found = [view.clone() for each in written for view, _ in _views(each)]
    for (tensor, index), saved in zip(parts, before, strict=True):
        tensor[index] = saved
    reference()
    expected = [pair for each in written for pair in _views(each)]
    for mine, (truth, tolerance) in zip(found, expected, strict=True):
        if not (error := _error(mine, truth)) <= tolerance:
            return f"its result is {error:.1%} away from the reference's"
    return None


def _tensors(written: Written) -> list[Tensor]:
    match written:
        case Rows():
            return [t for t in (written.data, written.codes, written.scales) if t is not None]
        case Routing():
            return [written.chosen, written.weights, written.plan]
        case Cache():
            return [written.data]
        case Slots():
            return [written.states]


def _index(written: Written) -> Tensor | EllipsisType:
    return written.live if isinstance(written, Slots) else ...


def _views(written: Written) -> list[tuple[Tensor, float]]:
    """What to compare, row by row, each with its tolerance."""
    match written:
        case Rows(data, _, _, _, codes, scales):
            rows = len(written.live)
            views = [(data[:rows], _TOLERANCE if data.is_floating_point() else _STRAY_DRAWS)]
            if rows and codes is not None and scales is not None:
                views.append((dequantize(codes[:rows], scales[:rows]), _FP8_TOLERANCE))
            return views
        case Routing():
            return [(written.chosen, 0), (written.plan, 0), (written.weights[None], _TOLERANCE)]
        case Cache(data):
            tolerance = _FP8_TOLERANCE if data.dtype == FP8 else _TOLERANCE
            return [(data.float().flatten(0, 2).flatten(1), tolerance)]
        case Slots(states, layer):
            parts = states[written.live].tensor_split([(layer.taps - 1) * layer.channels], 1)
            return [(part, _TOLERANCE) for part in parts]


def _error(found: Tensor, expected: Tensor) -> float:
    if not expected.numel():
        return 0
    if not expected.is_floating_point():
        return float((found != expected).double().mean())
    sound = expected.isfinite().all(1)  # a model may overflow, whatever runs it
    found, expected = found.double(), expected.double()
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(errors.where(sound, 0).max())
