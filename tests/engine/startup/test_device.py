"""A replica that is to run on a GPU never falls back to the CPU or to the reference ops."""

import importlib.util

import pytest
import torch

from octavo.engine.config import EngineConfig
from octavo.engine.startup import resolution
from octavo.errors import StartupError
from octavo.models.loader.source import ModelSource
from tests.support.backends import engine_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.mark.parametrize("listed", [False, True], ids=["no GPU", "a GPU that runs nothing"])
@pytest.mark.parametrize("backend", ["native", "transformers", "onnx"])
def test_a_gpu_that_torch_cannot_use_ends_the_start(tiny, monkeypatch, backend, listed):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: listed)
    file = "model" if backend == "onnx" else None
    with pytest.raises(StartupError, match=r"^.*torch \S+ cannot use one \(.+\).*--device cpu$"):
        engine_of(tiny, onnx_file=file, backend=backend, device="cuda")


@pytest.mark.parametrize(
    ("capability", "triton", "dtype", "cause"),
    [
        ((7, 5), True, "auto", "compute capability 7.5"),
        ((9, 0), False, "auto", "Triton is not installed"),
        ((9, 0), True, "float32", "dtype is float32"),
    ],
)
def test_a_gpu_runs_the_reference_only_when_asked_to(monkeypatch, capability, triton, dtype, cause):
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: triton)
    monkeypatch.delenv("OCTAVO_KERNELS", raising=False)
    threads = torch.get_num_threads()
    config = EngineConfig(ModelSource("any"), device="cuda", dtype=dtype, threads=threads)
    with pytest.raises(StartupError, match=f"{cause}.*OCTAVO_KERNELS=reference"):
        resolution.choose_ops(config, graphs=False)
    monkeypatch.setenv("OCTAVO_KERNELS", "reference")
    assert resolution.choose_ops(config, graphs=False).name == "reference"
