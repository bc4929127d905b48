"""One set of ops, with a torch reference and native CPU kernels."""

import importlib.util
import os
from typing import Any

import torch

from octavo_kernels.ops import Ops
from octavo_kernels.reference import ReferenceOps

VARIABLE = "OCTAVO_KERNELS"


class UnknownKernelsError(ValueError):
    """The kernels asked for cannot run here."""


def available(device: str = "cpu") -> list[str]:
    """The kernels that can run on a device, fastest first."""
    if device != "cpu" or importlib.util.find_spec("octavo_kernels._native") is None:
        return ["reference"]
    from octavo_kernels import _native

    return [*_native.supported(), "reference"]


def create(device: str, threads: int, name: str | None = None) -> Ops[Any, Any]:
    """The ops that `name` or the environment asks for, else the fastest."""
    names = available(device)
    name = name or os.environ.get(VARIABLE) or names[0]
    if name not in names:
        raise UnknownKernelsError(
            f"{VARIABLE} is {name!r}, but this {device} can run only: {', '.join(names)}"
        )
    if name == "reference":
        torch.set_num_threads(threads)
        return ReferenceOps(torch.device(device))
    from octavo_kernels.cpu import CpuOps

    return CpuOps(name, threads)
