"""system_fingerprint changes exactly when answers may."""

import json
import shutil

import pytest
import safetensors.torch

from octavo.config.served_model import resolve
from octavo.config.settings import Settings
from octavo.engine.startup.build import load_engine
from octavo.replica.model_hashes import hash_model
from tests.support.engines import edit_config


def fingerprint(folder, **given):
    settings = Settings(model=str(folder), **{"num_blocks": 8} | given)
    config = settings.engine_config()
    return resolve(settings).fingerprint, hash_model(config, load_engine(config)).fingerprint()


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy", copy_function=shutil.copy)


def test_the_fingerprint_stays_for_a_copy_under_another_name_and_other_batching(tiny, copy):
    edit_config(copy, transformers_version="0")
    batching = {"threads": 1, "block_size": 32, "num_blocks": 99, "max_num_seqs": 3}
    others = {"served_model_name": "x", "disable_prefix_caching": True, "max_model_len": 2048}
    assert fingerprint(tiny) == fingerprint(copy, **batching, **others)


def test_the_fingerprint_changes_with_each_thing_that_decides_an_answer(copy, monkeypatch):
    settings = [
        {},
        {"quantization": "none"},
        {"quantization": "none", "dtype": "float32"},
        {"kv_cache_dtype": "fp8"},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"chat_template": "chatml"},
        {"override_generation_config": {"min_p": 0.1}},
        {"max_tokens_limit": 5},
    ]
    found = [fingerprint(copy, **each) for each in settings]
    (copy / "tokenizer_config.json").write_text(json.dumps({"chat_template": "a"}))
    found.append(fingerprint(copy))
    tensors = safetensors.torch.load((copy / "model.safetensors").read_bytes())
    tensors["model.norm.weight"][3] += 1
    safetensors.torch.save_file(tensors, copy / "model.safetensors", {"format": "pt"})
    found.append(fingerprint(copy))
    monkeypatch.setenv("OCTAVO_KERNELS", "reference")
    found.append(fingerprint(copy))
    assert len(set(found)) == len(found)


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_a_nested_override_gives_the_fingerprint_of_the_edited_file(copy, backend):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    edit_config(copy, rope_parameters=rope)
    overridden = fingerprint(copy, backend=backend, hf_overrides={"rope_parameters": {"factor": 4}})
    edit_config(copy, rope_parameters=rope | {"factor": 4})
    assert overridden == fingerprint(copy, backend=backend)
