"""Wraps a transformers model, whose `forward` may take any subset of the usual arguments."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor

# What models call their cache, as an argument and as an output.
_CACHE_NAMES = "cache", "past_key_values", "cache_params", "state"
_OUTPUTS = "logits", "cache"  # the names of the items, if a model returns a tuple


class TransformersModel:
    """A transformers model as an `OwnCacheModel`. Paged attention calls its `forward` instead."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self._accepted = _forward_parameters(type(model))
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._accepted), None)
        self._new_cache: Callable[[], Any] = lambda: None
        self._rows: Tensor | slice | None = None  # for `_select_rows`, during a forward pass
        if (head := model.get_output_embeddings()) is not None:
            head.register_forward_pre_hook(self._select_rows)
        # A short text shows whether the model numbers positions as the engine does.
        positions = torch.arange(4, device=device)[None]
        ids, rows = positions + 5, slice(None)
        default = self.forward(ids, rows, None, use_cache=False)[0]
        given_positions = self.forward(ids, rows, None, use_cache=False, position_ids=positions)[0]
        if not given_positions.allclose(default, 1e-3, 1e-3):  # RoBERTa's positions start at 2
            self._accepted.discard("position_ids")
        if self._cache_name and self(ids, positions, torch.ones_like(ids), None, 1)[1] is None:
            # It makes no cache itself, so it gets the one that `generate` would give it.
            self._new_cache = lambda: transformers.DynamicCache(config=model.config)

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
        """Runs the model, and returns the logits of the tokens at `rows` and its cache, if any.

        Of the `offered` arguments, the model gets those that it accepts.
        """
        arguments = {name: value for name, value in offered.items() if name in self._accepted}
        if self._cache_name and cache is not None:
            arguments[self._cache_name] = cache
        self._rows = rows
        try:
            with torch.no_grad():
                output = self.model(input_ids=ids, **arguments)
            selected = self._rows is None
        finally:
            self._rows = None
        pairs = output.items() if isinstance(output, dict) else zip(_OUTPUTS, output, strict=False)
        output = dict(pairs)
        logits = output["logits"] if selected else output["logits"][:, rows]
        return logits, next((output[name] for name in _CACHE_NAMES if name in output), None)

    def _select_rows(self, head: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
        """Drops the hidden states whose logits are not needed, as a hook before the output layer.

        This does for every model what `logits_to_keep` does for some.
        """
        if self._rows is None or not given or given[0].ndim != 3:
            return given
        rows, self._rows = self._rows, None
        return given[0][:, rows], *given[1:]


def _forward_parameters(model_class: type) -> set[str]:
    """Returns the parameters of `forward`, and those of base classes that `**kwargs` may reach."""
    names: set[str] = set()
    for forward in (vars(c)["forward"] for c in model_class.__mro__ if "forward" in vars(c)):
        parameters = inspect.signature(forward).parameters
        names |= set(parameters)
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            break
    return names
