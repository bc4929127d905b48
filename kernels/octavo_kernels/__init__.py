"""One set of ops, with a torch reference, native CPU kernels and Triton kernels."""

import importlib.util
import os
from typing import Any

import torch

from octavo_kernels.ops import Ops
from octavo_kernels.reference import ReferenceOps

VARIABLE = "OCTAVO_KERNELS"
# By their activations, each with the compute capability that it needs.
TRITON = {"triton-fp8": (8, 9), "triton-bf16": (8, 0)}


class UnknownKernelsError(ValueError):
    """The kernels asked for cannot run here."""


def available(device: str = "cpu") -> list[str]:
    """The kernels that can run on a device, fastest first."""
    names = []
    if device == "cpu" and importlib.util.find_spec("octavo_kernels._native"):
        from octavo_kernels import _native

        names = _native.supported()
    if device == "cuda" and torch.version.cuda and importlib.util.find_spec("triton"):
        names = [n for n, least in TRITON.items() if torch.cuda.get_device_capability() >= least]
    return [*names, "reference"]


def create(
    device: str, threads: int, name: str | None = None, graphs: bool = True
) -> Ops[Any, Any]:
    """The ops that `name` or the environment asks for, else the fastest."""
    names = available(device)
    name = name or os.environ.get(VARIABLE) or names[0]
    interpreted = name in TRITON and os.environ.get("TRITON_INTERPRET") == "1"
    if name not in names and not interpreted:
        raise UnknownKernelsError(
            f"{VARIABLE} is {name!r}, but this {device} can run only: {', '.join(names)}"
        )
    if name == "reference":
        torch.set_num_threads(threads)
        return ReferenceOps(torch.device(device))
    if name in TRITON:
        from octavo_kernels.gpu.ops import TritonOps

        return TritonOps(name, torch.device(device), graphs)
    from octavo_kernels.cpu import CpuOps

    return CpuOps(name, threads)
