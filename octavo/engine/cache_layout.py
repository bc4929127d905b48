"""Takes rows out of caches whose form only their model knows, and joins them into a batch."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Side = Literal["left", "right"]  # of the padding
Path = tuple[object, ...]


class Held(NamedTuple):
    """A sequence's part of a cache."""

    cache: Any
    length: int  # its tokens
    row: int
    rows: int
    width: int  # the longest row's tokens


class CacheLayout:
    """Learnt by comparing the cache of one row of n tokens with that of two rows of n + 1."""

    def __init__(self, small: Any, large: Any) -> None:
        self._batched: dict[Path, int | None] = {}  # with the axis that grows, if any
        self._counters: set[Path] = set()
        self.token_bytes = self.state_bytes = 0  # of one row
        _walk(self._learn, [small, large])

    @property
    def grows(self) -> bool:
        return bool(self.token_bytes)

    def join(self, parts: Sequence[Held], side: Side) -> Any:
        """A copy, with no more padding than its longest row calls for."""

        def joined(path: Path, leaves: list[Any]) -> Any:
            if path in self._counters:
                return leaves[0] + (max(part.length for part in parts) - parts[0].width)
            if path not in self._batched:
                return leaves[0].clone() if isinstance(leaves[0], Tensor) else leaves[0]
            rows = [
                leaf.unflatten(0, (part.rows, -1))[part.row]
                for leaf, part in zip(leaves, parts, strict=True)
            ]
            if (axis := self._batched[path]) is None:
                return torch.cat(rows)
            return _padded(rows, [part.length for part in parts], axis, side)

        return _walk(joined, [part.cache for part in parts])

    def _learn(self, path: Path, leaves: list[Any]) -> None:
        small, large = leaves
        if not isinstance(small, Tensor) or len(small.shape) == 0 or len(small) == len(large):
            if torch.as_tensor(small + 1).equal(torch.as_tensor(large)):
                self._counters.add(path)
            return
        axis = next((a for a in range(1, small.ndim) if small.shape[a] != large.shape[a]), None)
        self._batched[path] = axis
        if axis is None:
            self.state_bytes += small.nbytes
        else:
            self.token_bytes += large.nbytes // 2 - small.nbytes


def _padded(rows: list[Tensor], lengths: list[int], axis: int, side: Side) -> Tensor:
    # A sliding window's layer holds fewer tokens than its sequence has.
    sizes = [min(row.shape[axis], length) for row, length in zip(rows, lengths, strict=True)]
    shape = list(rows[0].shape)
    shape[axis] = max(sizes)
    batch = rows[0].new_zeros(len(rows), *shape)
    for place, row, size in zip(batch, rows, sizes, strict=True):
        start = -size if side == "left" else 0
        place.narrow(axis, start, size).copy_(row.narrow(axis, start, size))
    return batch.flatten(0, 1)


def _walk(change: Callable[[Path, list[Any]], Any], nodes: list[Any], path: Path = ()) -> Any:
    """A copy of the first nest, with each tensor and integer made from all nests' at that place."""
    first = nodes[0]
    if isinstance(first, Tensor) or type(first) is int:
        return change(path, nodes)
    if isinstance(first, list | tuple):
        columns = enumerate(zip(*nodes, strict=True))
        items = [_walk(change, list(column), (*path, index)) for index, column in columns]
        return getattr(first, "_make", type(first))(items)
    if isinstance(first, dict):
        made = copy.copy(first)
        made.update({key: _walk(change, [n[key] for n in nodes], (*path, key)) for key in first})
        return made
    if not hasattr(first, "__dict__") or callable(first) or hasattr(first, "to_json_string"):
        return first  # the last kind is a model's configuration
    made = copy.copy(first)
    vars(made).update(_walk(change, [vars(node) for node in nodes], path))
    return made
