"""`octavo quantize` writes a checkpoint that octavo and transformers both read."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from octavo.errors import StartupError
from octavo.models.loader.source import ModelSource
from octavo.models.quantization.export import export
from tests.models.quantization.test_formats import IDS, logits, read_back
from tests.support.engines import load, relative_error, save_tiny
from tests.support.families import FAMILIES, save_family, save_with_vision
from tests.support.live_server import BIN
from tests.support.logits import logits_at_each_position

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen2", {"tie_word_embeddings": True}),
        ("mixtral", {"intermediate_size": 152}),
        ("qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 50}),
        ("qwen3_moe", EXPERTS),
    ],
)
def test_transformers_and_octavo_read_the_same_model_from_it(
    tmp_path, monkeypatch, family, changes
):
    monkeypatch.setattr("octavo.models.quantization.export._SHARD_BYTES", 100_000)
    model = save_tiny(tmp_path / "in", family, **changes)
    export(ModelSource(str(tmp_path / "in")), tmp_path / "out")
    assert len(list(tmp_path.glob("out/*.safetensors"))) > 1
    expected = read_back(tmp_path / "out", transformers.CompressedTensorsConfig(dequantize=True))
    assert 0.01 < relative_error(expected, logits(model), dim=1).median() < 0.2
    found = logits_at_each_position(load(tmp_path / "out", dtype="float32"), IDS)
    assert relative_error(found, expected, dim=1).median() < 2e-3


STACKED = "granite-moe", "granite4-h-moe", "gemma4-moe", "gpt-oss"


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in STACKED])
def test_each_family_is_read_back_alike_by_octavo_and_transformers(tmp_path, name):
    expected = logits(save_family(tmp_path / "in", name))
    export(ModelSource(str(tmp_path / "in")), tmp_path / "out")
    found = logits_at_each_position(load(tmp_path / "out", dtype="float32"), IDS)
    dequantizing = transformers.CompressedTensorsConfig(dequantize=True)
    assert relative_error(found, read_back(tmp_path / "out", dequantizing), dim=1).median() < 5e-3
    assert 0.01 < relative_error(found, expected, dim=1).median() < 0.4


def test_what_transformers_could_not_read_back_is_refused(tmp_path):
    save_family(tmp_path / "stacks its experts", "granite-moe")
    save_with_vision(tmp_path / "has a vision tower")
    for folder in list(tmp_path.iterdir()):
        with pytest.raises(StartupError, match=f"{folder.name}, which is not supported"):
            export(ModelSource(str(folder)), tmp_path / "out")
        assert not (tmp_path / "out").exists()


def test_the_command_writes_a_real_model_that_transformers_chats_with(smol, tmp_path):
    subprocess.run([BIN / "octavo", "quantize", smol, tmp_path], check=True)
    size = (tmp_path / "model.safetensors").stat().st_size
    assert size < 0.62 * (smol / "model.safetensors").stat().st_size
    chat = transformers.pipeline("text-generation", tmp_path, dtype=torch.float32)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = chat(question, max_new_tokens=10, do_sample=False)
    assert "Paris" in answer["generated_text"][-1]["content"]


def test_the_working_directory_is_filled_and_not_replaced(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(ModelSource(str(tiny)), Path())
    assert load(".").runtime.checkpoint_format == "compressed-tensors"
    assert all(path.is_file() for path in Path().iterdir())


def test_a_refusal_names_its_cause_and_leaves_nothing_behind(tiny, tmp_path):
    export(ModelSource(str(tiny)), tmp_path / "done")
    shutil.copytree(tiny, tmp_path / "broken")
    tensors = load_file(tiny / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"] = tensors["model.layers.1.mlp.up_proj.weight"] / 0
    save_file(tensors, tmp_path / "broken/model.safetensors")
    before = sorted(tmp_path.rglob("*"))
    for source, out, said in [
        (tiny, "done", "exists already"),
        (tiny, "done/config.json/deeper", "cannot write"),
        (tiny, "x" * 300, "cannot write"),
        (tmp_path / "done", "new", "quantised already"),
        (tmp_path / "broken", "new", "layers.1.mlp.up_proj"),
    ]:
        with pytest.raises(StartupError, match=said):
            export(ModelSource(str(source)), tmp_path / out)
    assert sorted(tmp_path.rglob("*")) == before
