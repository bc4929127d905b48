"""Loads LoRA adapters' weights, stacked like an MoE's experts so that a batch can mix them."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.models.layers.linear import LowRank
from octavo.models.loader.sharding import Parts, Span
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tensors import TensorFiles
from octavo.models.loader.weight_tensors import tensors_of
from octavo.models.lora.config import adapter_weights, read_adapter_config

Pack = Callable[[Tensor], Any]  # turns [experts, outputs, inputs] into a weight of the kernels
_Pair = tuple[Tensor, Tensor]  # a layer's A and its scaled B

_IN_DECODER = re.compile(r"\blayers\.\d+\..*")
# The towers for images and audio, and the draft layer. Their layers are numbered as the decoder's.
_NOT_IN_DECODER = re.compile(r"vision|visual\.|audio|\bmtp\.")


class _Adapter:
    """One adapter's weights. Those outside the text decoder are ignored."""

    def __init__(self, name: str, source: ModelSource) -> None:
        self._name, self._config = name, read_adapter_config(name, source)
        self._tensors = TensorFiles([adapter_weights(name, source)])
        keys = itertools.filterfalse(_NOT_IN_DECODER.search, self._tensors.names)
        self._keys = {_layer_key(key): key for key in keys}
        if not self._keys:
            raise StartupError(f"adapter {name!r} has no weights")

    def read(self, layer: str, outputs: int, inputs: int) -> _Pair | None:
        """Returns a layer's A and its scaled B, or None if the adapter leaves that layer alone."""
        keys = [self._keys.get(_layer_key(f"{layer}.lora_{side}.weight"), "") for side in "AB"]
        if not any(keys):
            return None
        if not all(keys):
            raise StartupError(f"adapter {self._name!r} has only half of {layer}: {max(keys)}")
        a, b = (self._tensors.read(key).float() for key in keys)
        if a.shape[1:] != (inputs,) or not len(a) or b.shape != (outputs, len(a)):
            raise StartupError(
                f"adapter {self._name!r} is for another model: its {layer} is {list(b.shape)} by "
                f"{list(a.shape)}, and this model's is {[outputs, inputs]}"
            )
        trained = keys[0].removeprefix("base_model.model.").removesuffix(".lora_A.weight")
        b = b * self._config.scale(trained, len(a))
        if not (a.isfinite().all() and b.isfinite().all()):
            raise StartupError(f"adapter {self._name!r} holds NaN or infinity in {layer}")
        return a, b

    def finish(self) -> None:
        """Refuses the adapter if it has a weight that no layer read."""
        if unread := set(self._tensors.close()) & set(self._keys.values()):
            raise StartupError(
                f"adapter {self._name!r} has {min(unread)}, but only this model's attention, "
                "recurrent and dense MLP layers take adapters"
            )


class _FusedLayer(NamedTuple):
    """A linear layer that takes adapters. Each of its parts has a range of the rank dimension."""

    parts: Parts
    inputs: Span
    order: Tensor | None  # the outputs that it keeps
    ranks: dict[str, int]  # by part

    def read(self, adapter: _Adapter) -> dict[str, _Pair]:
        totals = {name: span.total for name, span in self.parts}.items()
        pairs = {name: adapter.read(name, total, self.inputs.total) for name, total in totals}
        return {name: pair for name, pair in pairs.items() if pair}

    def stack(self, each: list[dict[str, _Pair]]) -> _Pair:
        """Returns adapters' A as [adapters, rank, inputs], and B as [adapters, outputs, rank]."""
        parts, rank, start = self.parts, sum(self.ranks.values()), 0
        down = torch.zeros(len(each), rank, self.inputs.size)
        up = torch.zeros(len(each), sum(span.size for _, span in parts), rank)
        for layer, room in self.ranks.items():
            own_outputs = torch.cat([torch.full((s.size,), name == layer) for name, s in parts])
            for index, pairs in enumerate(each):
                if layer in pairs:
                    a, b = pairs[layer]
                    rows = [b[span.slice] for name, span in parts if name == layer]
                    down[index, start : start + len(a)] = a[:, self.inputs.slice]
                    up[index, own_outputs, start : start + len(a)] = torch.cat(rows)
            start += room
        return down, up if self.order is None else up[:, self.order]


class Adapters:
    """The LoRA adapters that one model serves, each in a slot.

    With a `capacity`, every layer has room for that many adapters of up to `max_rank`, and for one
    that is being replaced. An adapter can then be written into a slot while others run.
    """

    def __init__(
        self, sources: Mapping[str, ModelSource], capacity: int = 0, max_rank: int = 0
    ) -> None:
        # What requests call the adapter in each slot. The kernels' slot 0, before these, is zeros.
        self.slots: list[str | None] = [*sources]
        self.slots += [None] * (max(capacity - len(sources), 0) + 1 if capacity else 0)
        self._max_rank = max_rank if capacity else 0
        self._adapters = [_Adapter(name, source) for name, source in sources.items()]
        self._layers: dict[object, tuple[_FusedLayer, LowRank] | None] = {}

    @property
    def ranks(self) -> list[dict[str, int]]:
        """The room in each layer, which decides the order of its sums."""
        return [layer.ranks for layer, _ in filter(None, self._layers.values())]

    def low_rank(
        self, parts: Parts, inputs: Span, order: Tensor | None, pack: Pack
    ) -> LowRank | None:
        """Returns a fused layer's slots, or None if it has none. Only the first call makes them."""
        if (key := (*parts, inputs)) not in self._layers:
            layer = _FusedLayer(parts, inputs, order, {})
            found = list(map(layer.read, self._adapters))
            for name, _ in parts:
                ranks = (len(pairs[name][0]) for pairs in found if name in pairs)
                layer.ranks[name] = max([self._max_rank, *ranks])
            self._layers[key] = None
            if rank := sum(layer.ranks.values()):
                down, up = layer.stack([{}, *found, *[{}] * (len(self.slots) - len(found))])
                self._layers[key] = layer, LowRank(pack(down), pack(up), rank)
        return made[1] if (made := self._layers[key]) else None

    def stage(self, name: str, source: ModelSource, pack: Pack) -> list[Tensor]:
        """Reads and checks a new adapter, and returns its tensors for `write`."""
        adapter, staged = _Adapter(name, source), []
        for layer, _ in filter(None, self._layers.values()):
            pairs = layer.read(adapter)
            for part, (a, _) in pairs.items():
                if len(a) > layer.ranks[part]:
                    limit = f"max_lora_rank is {self._max_rank}"
                    raise StartupError(f"adapter {name!r} has rank {len(a)} in {part}, and {limit}")
            staged += [t.cpu() for each in layer.stack([pairs]) for t in tensors_of(pack(each))]
        adapter.finish()
        return staged

    def write(self, slot: int, key: str, staged: list[Tensor]) -> None:
        """Puts an adapter in a slot that no request uses. Call it between steps."""
        weights = (
            w for _, each in filter(None, self._layers.values()) for w in (each.down, each.up)
        )
        for live, new in zip((t for w in weights for t in tensors_of(w)), staged, strict=True):
            live.view(1 + len(self.slots), -1)[1 + slot].copy_(new.view(-1))
        self.slots[slot] = key

    def finish(self) -> None:
        """Refuses any adapter that has a weight that no layer read."""
        for adapter in self._adapters:
            adapter.finish()
        self._adapters = []


def _layer_key(key: str) -> str:
    """Drops the start of a name, which depends on the class that PEFT wrapped.

    What is left begins with "layers.N.", or outside the layers with the module's own name.
    """
    return found[0] if (found := _IN_DECODER.search(key)) else ".".join(key.split(".")[-3:])
