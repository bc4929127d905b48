"""Moves a step's inputs to the device and its tokens back, without making the host wait."""

import itertools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from octavo_kernels.ops import round_up

Code = Literal["i", "f", "Q"]
_DTYPES = {"i": torch.int32, "f": torch.float32, "Q": torch.int64}
_ALIGNMENT = 16  # Triton compiles other code for a pointer that lacks it


class InputBuffers:
    """Arrays that the host fills and the ops read, end to end so that one copy moves them all.

    A GPU may not have taken the last step's yet, so there the host's arrays come in a pair.
    """

    def __init__(self, device: torch.device, **fields: tuple[Code, int]) -> None:
        self._places: dict[str, tuple[Code, slice]] = {}
        size = 0
        for name, (code, count) in fields.items():
            start = round_up(size, _ALIGNMENT)
            size = start + count * _DTYPES[code].itemsize
            self._places[name] = code, slice(start, size)
        self.memory = torch.zeros(size, dtype=torch.uint8, device=device)
        sides: list[tuple[Tensor, Any]] = [(self.memory, None)]
        if device.type == "cuda":
            pair = (torch.zeros(size, dtype=torch.uint8, pin_memory=True) for _ in range(2))
            sides = [(host, torch.cuda.Event()) for host in pair]
        self._turns = itertools.cycle([(host, sent, self._views(host)) for host, sent in sides])

    def __getitem__(self, name: str) -> Tensor:
        code, place = self._places[name]
        return self.memory[place].view(_DTYPES[code])

    def open(self) -> dict[str, Any]:
        """Writing one element through a memoryview takes a hundredth of the time of torch."""
        self._host, self._sent, views = next(self._turns)
        if self._sent is not None:
            self._sent.synchronize()
        return views

    def send(self, size: int | None = None) -> None:
        """Only so many bytes, if the last array's end may stay behind."""
        if self._sent is not None:
            self.memory[:size].copy_(self._host[:size], non_blocking=True)
            self._sent.record()

    def _views(self, host: Tensor) -> dict[str, Any]:
        memory = host.numpy().data
        return {name: memory[place].cast(code) for name, (code, place) in self._places.items()}


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """For what few steps need, and so has no place in a `InputBuffers`."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def fetch(tensor: Tensor) -> Callable[[], list[Any]]:
    """What the tensor holds once the work queued so far is done. Calling the result waits."""
    if tensor.device.type != "cuda":
        return tensor.tolist().copy
    host, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def wait() -> list[Any]:
        copied.synchronize()
        return host.tolist()

    return wait
