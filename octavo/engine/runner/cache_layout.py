"""Rebatches the caches of a model that keeps its own, without knowing their classes.

Continuous batching needs this whenever a sequence joins or leaves the decode batch.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

PaddingSide = Literal["left", "right"]  # of the padding
Path = tuple[object, ...]  # the keys and indices that lead to one leaf of a cache


class CacheRow(NamedTuple):
    """One sequence's row of a batched cache."""

    cache: Any
    length: int  # the sequence's tokens
    row: int  # its index in the batch
    rows: int  # the size of the batch
    width: int  # the tokens of the batch's longest row


class _Source(NamedTuple):
    """A cache that gives some of its rows to a new batch."""

    first: CacheRow  # the first of those rows
    rows: Tensor  # their indices in this cache
    indices: Tensor  # their indices in the new one
    longest: int  # the tokens of the longest of them


class CacheLayout:
    """Knows which of a cache's tensors have a batch dimension, and which grow with the text.

    It learns this by comparing two caches: `small` has one row of n tokens, and `large` has two
    rows of n + 1.
    """

    def __init__(self, small: Any, large: Any) -> None:
        # The tensors with a batch dimension, each with the axis that grows with the text, if any.
        self._batched: dict[Path, int | None] = {}
        self._length_counters: set[Path] = set()
        # One row's bytes: those for each token, and those of its fixed-size state.
        self.token_bytes = self.state_bytes = 0
        _walk(self._learn, [small, large])

    @property
    def grows(self) -> bool:
        """Whether the cache grows with the text. A purely recurrent model's does not."""
        return bool(self.token_bytes)

    def join(self, parts: Sequence[CacheRow], side: PaddingSide) -> Any:
        """Copies rows of any caches into one new cache, padded on `side` to its longest row."""
        indices: dict[int, list[int]] = {}  # most parts come from the last step's one cache
        for index, part in enumerate(parts):
            indices.setdefault(id(part.cache), []).append(index)
        sources = [
            _Source(
                parts[own[0]],
                torch.tensor([parts[index].row for index in own]),
                torch.tensor(own),
                max(parts[index].length for index in own),
            )
            for own in indices.values()
        ]
        shift = max(source.longest for source in sources) - parts[0].width

        def joined(path: Path, leaves: list[Any]) -> Any:
            if path in self._length_counters:
                return leaves[0] + shift
            if path in self._batched:
                return _gather(leaves, sources, len(parts), self._batched[path], side)
            return leaves[0].clone() if isinstance(leaves[0], Tensor) else leaves[0]

        return _walk(joined, [source.first.cache for source in sources])

    def _learn(self, path: Path, leaves: list[Any]) -> None:
        """Classifies one leaf as a count of tokens, a batched tensor, or neither."""
        small, large = leaves
        if not isinstance(small, Tensor) or len(small.shape) == 0 or len(small) == len(large):
            if torch.as_tensor(small + 1).equal(torch.as_tensor(large)):
                self._length_counters.add(path)
            return
        axis = next((a for a in range(1, small.ndim) if small.shape[a] != large.shape[a]), None)
        self._batched[path] = axis
        if axis is None:
            self.state_bytes += small.nbytes
        else:
            self.token_bytes += large.nbytes // 2 - small.nbytes


def _gather(
    leaves: list[Tensor], sources: list[_Source], count: int, axis: int | None, side: PaddingSide
) -> Tensor:
    """Builds one tensor of `count` rows from that tensor of each source. `axis` is the tokens'."""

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
        end(batch, size)[source.indices] = end(leaf, size)[source.rows]
    return batch.flatten(0, 1)


def _walk(change: Callable[[Path, list[Any]], Any], nodes: list[Any], path: Path = ()) -> Any:
    """Maps `change` over the leaves of several nests of the same structure, into a new nest.

    A leaf is a tensor or an integer. `change` gets its path, and that leaf of every nest.
    """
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
        return first  # what has `to_json_string` is a model's config
    made = copy.copy(first)
    vars(made).update(_walk(change, [vars(node) for node in nodes], path))
    return made
