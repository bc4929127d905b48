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
    if device == "cuda" and not triton_obstacle():
        names = [n for n, least in TRITON.items() if torch.cuda.get_device_capability() >= least]
    return [*names, "reference"]


def triton_obstacle() -> str | None:
    """Why none of the Triton kernels can run on this machine's GPU, or None if some can."""
    if not torch.version.cuda:
        return "torch is not built for CUDA"
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    found, least = torch.cuda.get_device_capability(), min(TRITON.values())
    if found < least:
        return "the GPU has compute capability {}.{}, and they need {}.{}".format(*found, *least)
    return None


def requested(name: str | None = None) -> str | None:
    """The kernels that `name` or else the environment asks for, if either does."""
    return name or os.environ.get(VARIABLE) or None


def create(
    device: str, threads: int, name: str | None = None, graphs: bool = True
) -> Ops[Any, Any]:
    """The ops that `name` or the environment asks for, else the fastest."""
    names = available(device)
    name = requested(name) or names[0]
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
