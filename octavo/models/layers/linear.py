"""A linear layer, with the low-rank term of each row's adapter.

An adapter is an expert that its rows are routed to. So its sums have the matmul's fixed order.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from octavo_kernels.ops import Gate, Kind, Ops, Rows


class Adapting:
    """Which adapter each row has, and the buffers that all layers share."""

    def __init__(self, ops: Ops[Any, Any], adapters: int, capacity: int, count: Tensor) -> None:
        self._ops, self._capacity, self._count = ops, capacity, count
        self._buffers: dict[tuple[str, int], Rows] = {}
        self.choice = ops.rows(capacity, 1 + adapters, count)  # one-hot; the first is none
        self.routing = ops.routing(capacity, 1 + adapters, 1)

    def rows(self, use: str, width: int) -> Rows:
        if (use, width) not in self._buffers:
            made = self._ops.rows(self._capacity, width, self._count, Kind.NARROW)
            self._buffers[use, width] = made
        return self._buffers[use, width]


@dataclass(frozen=True)
class LowRank:
    down: Any
    up: Any
    rank: int
    gate: Gate  # which must come after the sum, and so is not the weight's


@dataclass(frozen=True)
class Linear:
    weight: Any
    low_rank: LowRank | None = None

    def __call__(self, ops: Ops[Any, Any], out: Rows, x: Rows, adapting: Adapting | None) -> None:
        if not (adapting and (extra := self.low_rank)):
            return ops.linear(out, x, self.weight)
        base = adapting.rows("base", 2 * out.width) if extra.gate else out
        low, delta = adapting.rows("low", extra.rank), adapting.rows("delta", base.width)
        ops.linear(base, x, self.weight)
        ops.linear(low, x, extra.down, adapting.routing)
        ops.linear(delta, low, extra.up, adapting.routing)
        return ops.combine(out, base, delta, extra.gate)
