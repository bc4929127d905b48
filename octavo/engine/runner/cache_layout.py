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


class _Source(NamedTuple):
    """A cache that gives some of its rows to a new one."""

    first: Held
    rows: Tensor
    places: Tensor
    longest: int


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
        places: dict[int, list[int]] = {}  # most parts come from the last step's one cache
        for place, part in enumerate(parts):
            places.setdefault(id(part.cache), []).append(place)
        sources = [
            _Source(
                parts[own[0]],
                torch.tensor([parts[place].row for place in own]),
                torch.tensor(own),
                max(parts[place].length for place in own),
            )
            for own in places.values()
        ]
        shift = max(source.longest for source in sources) - parts[0].width

        def joined(path: Path, leaves: list[Any]) -> Any:
            if path in self._counters:
                return leaves[0] + shift
            if path in self._batched:
                return _gather(leaves, sources, len(parts), self._batched[path], side)
            return leaves[0].clone() if isinstance(leaves[0], Tensor) else leaves[0]

        return _walk(joined, [source.first.cache for source in sources])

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


def _gather(
    leaves: list[Tensor], sources: list[_Source], count: int, axis: int | None, side: Side
) -> Tensor:
    def end(tensor: Tensor, size: int) -> Tensor:
        if axis is None:
            return tensor
        return tensor.narrow(axis + 1, -size if side == "left" else 0, size)

    # [rows, a row's share of the first dimension, ...]
    leaves = [
        leaf.unflatten(0, (s.first.rows, -1)) for leaf, s in zip(leaves, sources, strict=True)
    ]
    shape, sizes = [count, *leaves[0].shape[1:]], [0] * len(leaves)
    if axis is not None:  # a sliding window's layer holds fewer tokens than its sequence has
        sizes = [min(t.shape[axis + 1], s.longest) for t, s in zip(leaves, sources, strict=True)]
        shape[axis + 1] = max(sizes)
    batch = leaves[0].new_zeros(shape)
    for leaf, source, size in zip(leaves, sources, sizes, strict=True):
        end(batch, size)[source.places] = end(leaf, size)[source.rows]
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
