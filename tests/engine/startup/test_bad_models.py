"""A model that cannot be served gets one line that names the cause, on either backend."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from octavo.errors import StartupError
from tests.support import mock_hub
from tests.support.backends import engine_of
from tests.support.engines import ROOT, edit_config, save_tiny

SHARD = "model-00002-of-*.safetensors"
ENCODER = {"vocab_size": 301, "hidden_size": 48, "num_hidden_layers": 1, "initializer_range": 0.2}


@pytest.fixture(params=["llama", "gpt_neox"])
def folder(request, tmp_path):
    save_tiny(tmp_path, request.param, shard="200KB")
    return tmp_path


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        engine_of(folder, **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_a_truncated_or_missing_shard_is_named(folder):
    (shard,) = folder.glob(SHARD)
    os.truncate(shard, shard.stat().st_size - 50)
    assert f"cannot read {shard}" in refusal(folder)
    shard.unlink()
    assert f"lacks its weights file {shard.name}" in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 3}, "lacks"),
        ({"num_hidden_layers": 1}, "layers.1."),
        ({"intermediate_size": 151}, "config.json calls for"),
        ({"model_type": "lama"}, "knows the model_type 'lama'"),
        ({"model_type": "vit"}, "no causal language model for 'vit'"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "AWQ"),
        ({"quantization_config": {"quant_method": "novel"}}, "novel"),
    ],
)
def test_weights_that_config_json_does_not_describe_are_refused(folder, changes, named):
    edit_config(folder, **changes)
    assert named in refusal(folder)


def test_a_weight_that_is_not_finite_is_refused(tmp_path):
    save_tiny(tmp_path, "gpt2")
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors["transformer.h.1.mlp.c_fc.weight"][3, 4] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    assert "h.1.mlp.c_fc holds NaN" in refusal(tmp_path, quantization="fp8")
    assert "not finite" in refusal(tmp_path)
    tensors["transformer.wpe.weight"][100, 0] = torch.inf
    save_file(tensors, tmp_path / "model.safetensors")
    assert "wpe.weight holds NaN or infinity" in refusal(tmp_path)


@pytest.mark.parametrize("kind", ["BertModel", "BertForMaskedLM", "BertLMHeadModel"])
def test_an_encoder_is_no_chat_model(tmp_path, kind):
    torch.manual_seed(0)
    config = transformers.BertConfig(intermediate_size=64, **ENCODER)
    getattr(transformers, kind)(config).save_pretrained(tmp_path)
    assert "not a causal language model" in refusal(tmp_path)


def test_too_little_memory_is_named_before_any_is_taken(folder, monkeypatch):
    monkeypatch.setattr("octavo.machine.free_memory", lambda: 1000)
    assert "is free: set quantization to fp8, take a smaller model" in refusal(folder)


def test_a_pickle_runs_no_code(folder):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    for file in folder.glob("model*"):
        file.unlink()
    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    assert "could run code" in refusal(folder) and not (folder / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"backend": "native"}, "backend is native, but"),
        ({"tensor_parallel_size": 2}, "tensor_parallel_size above 1 needs the native backend"),
        ({"lora_modules": {"a": None}}, "lora_modules needs the native backend"),
        ({"quantization": "w8a8"}, "quantization w8a8 needs the native backend"),
        ({"max_model_len": 2049}, "positions end at 2048"),
    ],
)
def test_what_only_the_native_back_end_does_is_refused_by_name(tmp_path, settings, named):
    save_tiny(tmp_path, "gpt2")
    assert named in refusal(tmp_path, **settings)


def test_a_gated_repository_says_how_to_get_in(tiny, tmp_path):
    # A process of its own, since the hub's client reads its variables on import.
    script = (
        "from octavo.models.loader.source import ModelSource;"
        f"ModelSource({mock_hub.NAME!r}).folder()"
    )
    with mock_hub.hub(tiny) as server:
        variables = os.environ | server.variables(str(tmp_path)) | {"HF_TOKEN": "hf_other"}
        ran = subprocess.run(
            [sys.executable, "-c", script], env=variables, cwd=ROOT, capture_output=True, text=True
        )
    assert "is gated: accept its terms" in ran.stderr.splitlines()[-1]
