"""The decorator, type aliases and constants that Triton kernels are written with."""

import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import triton
import triton.language as tl

from octavo_kernels import ops

GROUP = tl.constexpr(ops.GROUP)
LOG2E = tl.constexpr(1.4426950408889634)

Pointer: TypeAlias = tl.tensor  # or None, which compiles the code that uses it away
Value: TypeAlias = tl.tensor  # a scalar or a block; as a return type, also a tuple of them


def kernel(function: Callable[..., None]) -> Any:
    """Wraps `triton.jit` so that a kernel is never specialised on its `int` arguments.

    Triton would otherwise compile it again for an integer that is 1 or a multiple of 16.
    """
    parameters = inspect.signature(function).parameters.values()
    integers = [parameter.name for parameter in parameters if parameter.annotation is int]
    return triton.jit(function, do_not_specialize=integers)
