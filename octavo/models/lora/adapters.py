"""LoRA adapters' weights, stacked like experts so that one batch can mix them."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from octavo.errors import StartupError
from octavo.models.loader.sharding import Part, Span
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tensors import open_tensors
from octavo.models.lora.config import adapter_weights, read_adapter_config

_IN_DECODER = re.compile(r"\blayers\.\d+\..*")  # what comes before depends on the class it wrapped


class _Adapter:
    def __init__(self, name: str, source: ModelSource) -> None:
        self._name, self._config = name, read_adapter_config(name, source)
        self._tensors = open_tensors([adapter_weights(name, source)])
        self._keys = {_place(key): key for key in self._tensors.close() if "vision" not in key}
        self._unread = set(self._keys.values())
        if not self._keys:
            raise StartupError(f"adapter {name!r} has no weights")

    def read(self, layer: str, outputs: int, inputs: int) -> tuple[Tensor, Tensor] | None:
        """A, and B with the scale in it."""
        keys = [self._keys.get(_place(f"{layer}.lora_{side}.weight"), "") for side in "AB"]
        if not any(keys):
            return None
        if not all(keys):
            raise StartupError(f"adapter {self._name!r} has only half of {layer}: {max(keys)}")
        self._unread -= set(keys)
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
        if self._unread:
            raise StartupError(
                f"adapter {self._name!r} has {min(self._unread)}, but only this model's attention, "
                "Mamba and dense MLP layers take adapters"
            )


class Adapters:
    def __init__(self, sources: Mapping[str, ModelSource]) -> None:
        self.names = tuple(sources)
        self._each = [_Adapter(name, source) for name, source in sources.items()]

    def factors(self, parts: Sequence[Part], inputs: Span) -> tuple[Tensor, Tensor] | None:
        """[1 + adapters, rank, inputs] and [1 + adapters, outputs, rank], for a fused layer.

        The first is zero, for the base model. Each part has ranks of its own.
        """
        downs, ups = [], []
        outputs = sum(span.size for _, span in parts)
        for layer, total in {name: span.total for name, span in parts}.items():
            found = [adapter.read(layer, total, inputs.total) for adapter in self._each]
            if not (rank := max((len(pair[0]) for pair in found if pair), default=0)):
                continue
            downs.append(down := torch.zeros(1 + len(found), rank, inputs.size))
            ups.append(up := torch.zeros(1 + len(found), outputs, rank))
            for index, pair in enumerate(found, 1):
                if pair:
                    a, b = pair
                    rows = [b[span.start : span.stop] for name, span in parts if name == layer]
                    mine = [torch.full((span.size,), name == layer) for name, span in parts]
                    down[index, : len(a)] = a[:, inputs.start : inputs.stop]
                    up[index, torch.cat(mine), : len(a)] = torch.cat(rows)
        return (torch.cat(downs, 1), torch.cat(ups, 2)) if downs else None

    def finish(self) -> None:
        for adapter in self._each:
            adapter.finish()


def _place(key: str) -> str:
    return found[0] if (found := _IN_DECODER.search(key)) else key
