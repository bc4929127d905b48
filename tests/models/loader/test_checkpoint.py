"""The native loader reads a checkpoint as transformers does, and names what it cannot read."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from octavo.errors import StartupError
from octavo.models.config import read_config
from tests.support.engines import edit_config, load, random_ids
from tests.support.logits import logits_at_each_position


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def refusal(folder, **settings):
    with pytest.raises(StartupError) as caught:
        load(folder, backend="native", **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_parameters": {"rope_type": "axial"}}, "axial"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "short_factor"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "alpha": 0.7}}, "alpha"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"intermediate_size": 151}, "gate_proj"),
        ({"num_hidden_layers": 3}, "model.layers.2"),
        ({"num_hidden_layers": 1}, "model.layers.1"),
    ],
)
def test_a_config_that_we_would_misread_is_refused_by_name(folder, changes, named):
    edit_config(folder, **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-50])
    assert name in refusal(folder)
    (folder / name).unlink()
    assert name in refusal(folder)


def test_a_weight_that_is_not_finite_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][3, 4] = torch.nan
    save_file(tensors, folder / "changed")
    (folder / "changed").replace(folder / "model.safetensors")
    assert "model.layers.1.mlp.up_proj" in refusal(folder)


def test_settings_beyond_the_model_or_the_machine_are_named(folder):
    assert "max_model_len" in refusal(folder, max_model_len=2049)
    assert "num_blocks" in refusal(folder, num_blocks=10**12)


@pytest.mark.parametrize(
    ("settings", "size"),
    [({}, 1), ({"quantization": "none"}, 2), ({"quantization": "none", "dtype": "float32"}, 4)],
)
def test_weights_take_the_bytes_that_the_settings_promise(smol, settings, size):
    share = load(smol, **settings).runtime.weight_bytes / read_config(smol).parameters
    assert size <= share < size + 0.01


@pytest.mark.parametrize("dropped", [None, "model.embed_tokens.weight", "lm_head.weight"])
def test_tied_tables_are_read_as_transformers_reads_them(folder, dropped):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensors.pop(dropped, None)
    save_file(tensors, folder / "model.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "stale"}}')
    edit_config(folder, tie_word_embeddings=True)
    ids = random_ids(20)
    expected = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits[0]
    found = logits_at_each_position(load(folder, quantization="none", dtype="float32"), ids)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
