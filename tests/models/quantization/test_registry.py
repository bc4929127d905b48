"""A new weight format needs only its own module and a line in the registry."""

import shutil
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from octavo.errors import StartupError
from octavo.models.quantization import registry
from octavo.models.quantization.weight_format import refuse
from tests.support.backends import error_of
from tests.support.engines import KERNELS, edit_config, load

# This file is the new format's module: 4-bit integers, two in a byte, with a scale for each row.


@dataclass(frozen=True)
class Int4Format:
    name: str = "int4"
    weight_type, bits = "int4", 8
    unused_suffixes = (".calibration",)

    def read(self, tensors, layer, shape, rows):
        if f"{layer}.packed" not in tensors:
            return tensors.read(f"{layer}.weight", shape)[rows], None
        outputs, inputs = shape
        packed = tensors.read(f"{layer}.packed", (outputs, inputs // 2))[rows]
        values = packed.repeat_interleave(2, 1)
        values[:, 1::2] >>= 4
        return (values & 15).char() - 8, tensors.read(f"{layer}.scales", (outputs,))[rows]


def claims(method, config):
    return method == "int4"


def parse(method, config):
    if config["group_size"] != -1:
        refuse(f"int4 in groups of {config['group_size']}")
    return Int4Format()


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(registry, "FORMATS", [*registry.FORMATS, sys.modules[__name__]])


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """A folder in the new format, and a torch model with the same rounded weights."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    tensors = {}
    for name, weight in load_file(tiny / "model.safetensors").items():
        if not name.endswith("proj.weight"):
            tensors[name] = weight
            continue
        layer, scales = name.removesuffix(".weight"), weight.float().abs().amax(1) / 7
        values = (weight / scales[:, None]).round()
        model.get_parameter(name).data = values * scales[:, None]
        codes = (values + 8).byte()
        tensors[f"{layer}.packed"] = codes[:, ::2] | codes[:, 1::2] << 4
        tensors |= {f"{layer}.scales": scales, f"{layer}.calibration": torch.zeros(1)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config={"quant_method": "int4", "group_size": -1})
    return folder, model


def test_a_registered_format_runs_on_the_kernels_or_dequantised(checkpoint, registered):
    folder, model = checkpoint
    dequantized = load(folder, quantization="none", dtype="float32")
    assert error_of(model, dequantized).max() < 1e-4
    for kernels in KERNELS:
        engine = load(folder, kernels=kernels, dtype="float32")
        assert (engine.runtime.backend, engine.runtime.checkpoint_format) == ("native", "int4")
        assert engine.runtime.weight_bytes < 0.5 * dequantized.runtime.weight_bytes
        assert error_of(model, engine).max() < 0.05


def test_a_registered_format_refuses_a_variant_by_name(checkpoint, registered):
    with pytest.raises(StartupError, match="quantised as int4 in groups of 32"):
        load(checkpoint[0], hf_overrides={"quantization_config": {"group_size": 32}})


def test_a_format_that_is_not_registered_has_no_native_code(checkpoint):
    with pytest.raises(StartupError, match="quantised as int4, which has no native code"):
        load(checkpoint[0], backend="native")
