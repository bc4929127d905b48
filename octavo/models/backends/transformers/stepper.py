"""Calls a model's `forward` with the arguments that it takes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"
_OUTPUTS = "logits", "cache"  # of a model that gives a tuple


class Pretrained:
    """A `Stepper` on the model's own cache, and the plain call that paged attention builds on."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self._takes = _arguments(type(model))
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), None)
        self._new_cache: Callable[[], Any] = lambda: None
        self._rows: Tensor | slice | None = None
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(self._pick_rows)
        positions = torch.arange(4, device=device)[None]
        ids, rows = positions + 5, slice(None)
        own = self.forward(ids, rows, None, use_cache=False)[0]
        told = self.forward(ids, rows, None, use_cache=False, position_ids=positions)[0]
        if not told.allclose(own, 1e-3, 1e-3):  # RoBERTa's positions start at 2
            self._takes.discard("position_ids")
        if self._cache_name and self(ids, positions, torch.ones_like(ids), None, 1)[1] is None:
            self._new_cache = lambda: transformers.DynamicCache(
                config=model.config
            )  # as `generate`

    def __call__(
        self, ids: Tensor, positions: Tensor, mask: Tensor, cache: Any, keep: int
    ) -> tuple[Tensor, Any]:
        width = mask.shape[1]
        return self.forward(
            ids,
            slice(-keep, None),
            self._new_cache() if cache is None else cache,
            use_cache=True,
            position_ids=positions,
            attention_mask=None if mask.all() else mask,  # recurrent models take none with a cache
            cache_position=torch.arange(width - ids.shape[1], width, device=self.device),
        )

    def forward(
        self, ids: Tensor, rows: Tensor | slice, cache: Any, **offered: Any
    ) -> tuple[Tensor, Any]:
        """The logits of those rows, and any cache."""
        arguments = {name: value for name, value in offered.items() if name in self._takes}
        if self._cache_name and cache is not None:
            arguments[self._cache_name] = cache
        self._rows = rows
        try:
            with torch.no_grad():
                output = self.model(input_ids=ids, **arguments)
            picked = self._rows is None
        finally:
            self._rows = None
        pairs = output.items() if isinstance(output, dict) else zip(_OUTPUTS, output, strict=False)
        output = dict(pairs)
        logits = output["logits"] if picked else output["logits"][:, rows]
        return logits, next((output[name] for name in _CACHE_NAMES if name in output), None)

    def _pick_rows(self, head: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """Does for every model what `logits_to_keep` does for some."""
        if self._rows is None or not given or given[0].ndim != 3:
            return given
        rows, self._rows = self._rows, None
        return given[0][:, rows], *given[1:]


def _arguments(model_class: type) -> set[str]:
    """Its own, and through `**kwargs` those of the classes above it."""
    names: set[str] = set()
    for forward in (vars(c)["forward"] for c in model_class.__mro__ if "forward" in vars(c)):
        parameters = inspect.signature(forward).parameters
        names |= set(parameters)
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            break
    return names
