"""Reaches the tensors inside a weight, whichever kernels have packed it.

A weight is a tensor, or a dataclass whose fields are weights and plain values.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor


def map_tensors(weight: Any, change: Callable[[Tensor], object]) -> Any:
    """Returns a copy of a weight in which `change` has replaced each tensor."""
    if isinstance(weight, Tensor):
        return change(weight)
    if not dataclasses.is_dataclass(type(weight)):
        return weight
    fields = {name: map_tensors(value, change) for name, value in vars(weight).items()}
    return dataclasses.replace(weight, **fields)


def tensors_of(weight: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(weight, found.append)
    return found


def layout_of(weight: Any) -> Any:
    """Returns what must be equal in two weights for one to be copied over the other."""
    return map_tensors(weight, lambda tensor: (tensor.shape, tensor.dtype))
