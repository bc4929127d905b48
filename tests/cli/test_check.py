"""`octavo check`, and the same check at the start of `octavo serve`."""

import json
import os
import re
import subprocess

import pytest

from octavo import machine
from octavo.cli.preflight import check_model, require_room
from octavo.config.settings import Settings
from octavo.engine.startup.memory_estimate import GIB
from octavo.errors import StartupError
from octavo.models.backends.transformers.loading import count_parameters
from tests.support import mock_hub
from tests.support.cli import octavo
from tests.support.engines import load, save_tiny
from tests.support.families import FAMILIES, save_family
from tests.support.live_server import BIN
from tests.support.waiting import free_port

LLAMA_70B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 8192}
LLAMA_70B |= {"intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
LLAMA_70B |= {"num_key_value_heads": 8, "max_position_embeddings": 131072}


def described(folder, config, tensors=("model.norm.weight",)):
    """Makes a model that has a config and an index, and nothing in its weights' file."""
    (folder / "config.json").write_text(json.dumps(config))
    index = {"weight_map": dict.fromkeys(tensors, "part.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "part.safetensors").touch()
    return folder


def report(*arguments):
    result = octavo("check", *arguments)
    assert result.status == 0, result.stderr
    return dict(re.findall(r"^  (.+?)  +(.+)$", result.stdout, re.MULTILINE))


def test_a_large_model_gets_its_memory_and_the_fewest_cards_that_hold_it(tmp_path):
    said = report(described(tmp_path, LLAMA_70B))
    assert (said["backend"], said["same answer under any load"]) == ("native", "yes")
    # Its 70.55 billion weights take a byte each, and a token takes 80 * 2 * 8 * 128 * 2 bytes.
    assert (said["weights"], said["cache of 131,072 tokens"]) == ("65.71 GiB", "40.00 GiB")
    assert said["L4, A10G, RTX 4090"].startswith("4 cards")
    assert said["H100, A100 80GB"].endswith("holds 11,118 tokens")
    assert said["H200"] == "1 card, 57.84 GiB left for the cache"
    wide = report(tmp_path, "--quantization", "none", "--kv-cache-dtype", "fp8")
    assert (wide["weights"], wide["cache of 131,072 tokens"]) == ("131.41 GiB", "20.00 GiB")
    assert wide["H200"].startswith("2 cards")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_estimate_is_near_what_each_family_takes(tmp_path, name):
    save_family(tmp_path, name)
    memory = check_model(Settings(model=str(tmp_path), quantization="none")).memory
    loaded = load(tmp_path, quantization="none").runtime.weight_bytes
    assert 0.92 * loaded < memory.weight_bytes <= loaded


def test_the_index_shows_whether_there_is_a_draft_layer(tmp_path):
    save_family(tmp_path, "qwen3.5")
    assert report(tmp_path)["speculation"].startswith("multi-token prediction if")
    config = json.loads((tmp_path / "config.json").read_text())
    assert report(described(tmp_path, config))["speculation"] == "prompt lookup"
    described(tmp_path, config, ["mtp.fc.weight"])
    assert report(tmp_path)["speculation"] == "multi-token prediction"


def test_another_backend_is_named_with_the_reason_and_what_it_lacks(tmp_path):
    model = save_tiny(tmp_path, "gpt_neox")
    assert count_parameters(tmp_path, {}) == model.num_parameters()
    said = report(tmp_path)
    assert said["backend"] == "transformers, since model_type 'gpt_neox' has no native code"
    assert said["speculation"] == said["tensor parallelism"] == "no"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq", "version": "gemv"}}, "gptqmodel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "neither a cross-encoder"),
    ],
)
def test_what_no_backend_can_run_is_refused_with_the_cause(tmp_path, changes, cause):
    result = octavo("check", described(tmp_path, LLAMA_70B | changes))
    assert result.status == 1 and cause in result.stderr


def test_a_missing_shard_is_named(tmp_path):
    (described(tmp_path, LLAMA_70B) / "part.safetensors").unlink()
    assert "lacks its weights file part.safetensors" in octavo("check", tmp_path).stderr


@pytest.mark.parametrize(
    ("listed", "settings", "refusal"),
    [
        ("", {}, "65.71 GiB of memory"),
        ("23034 23034", {}, "65.71 GiB on each GPU"),
        ("23034 23034", {"tensor_parallel_size": 4}, None),
        ("81559", {}, None),
        ("81559", {"device": "cpu"}, "65.71 GiB of memory"),
        ("[N/A]", {}, None),
    ],
)
def test_weights_that_this_machine_cannot_hold_are_refused(
    tmp_path, monkeypatch, listed, settings, refusal
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nset -f; printf '%s\\n' {listed}")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(machine, "free_memory", lambda: 60 * GIB)
    model = check_model(Settings(model=str(described(tmp_path, LLAMA_70B)), **settings))
    if refusal:
        with pytest.raises(StartupError, match=refusal):
            require_room(model)
    else:
        assert require_room(model) is None


@pytest.mark.parametrize(
    ("command", "changes", "status", "said"),
    [
        ("check", {}, 0, "H200"),
        ("serve", {"model_type": "llama9"}, 1, "knows the model_type 'llama9'"),
        ("serve", {"num_hidden_layers": 8000}, 1, "the weights of"),
    ],
)
def test_no_weights_are_downloaded_and_no_ray_starts(tmp_path, command, changes, status, said):
    (tmp_path / "model").mkdir()
    with mock_hub.hub(described(tmp_path / "model", LLAMA_70B | changes)) as server:
        variables = server.variables(str(tmp_path / "cache")) | {"PYTHONPROFILEIMPORTTIME": "1"}
        port = ["--port", str(free_port())] if command == "serve" else []
        arguments = [BIN / "octavo", command, mock_hub.NAME, *port]
        ran = subprocess.run(arguments, env=os.environ | variables, capture_output=True, text=True)
    assert ran.returncode == status and said in ran.stdout + ran.stderr
    assert "config.json" in server.downloads and "part.safetensors" not in server.downloads
    assert not re.search(r"\| +ray$", ran.stderr, re.MULTILINE)
