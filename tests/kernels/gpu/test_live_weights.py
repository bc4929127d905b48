"""Weights and an adapter that are written in place, under the Triton kernels' recorded steps."""

from dataclasses import replace

import pytest
import torch

from octavo.models.loader.source import ModelSource
from tests.support.engines import load, logits_of, random_ids, request, save_tiny
from tests.support.gpu import DEVICE
from tests.support.versions import save_lora, save_trained

pytestmark = pytest.mark.gpu
SETTINGS = {"device": DEVICE, "threads": 1, "max_num_seqs": 1, "disable_prefix_caching": True}
SETTINGS |= {"max_model_len": 8, "max_num_batched_tokens": 4, "kernels": "triton-bf16"}


def test_logits_equal_those_of_a_fresh_engine(tmp_path):
    save_tiny(old := tmp_path / "old", num_hidden_layers=1)
    new = save_trained(old, tmp_path / "new")
    adapter = ModelSource(str(save_lora(old, tmp_path / "adapter")))
    engine = load(old, max_loras=1, **SETTINGS)
    engine.weights.write(engine.weights.stage_folder(ModelSource(str(new))))
    engine.weights.adapters.write(1, "a", engine.weights.stage_adapter("a", adapter))
    fresh = load(new, max_loras=1, lora_modules={"a": adapter}, **SETTINGS)
    asked = replace(request("target", random_ids(3), 1), adapter="a")
    assert torch.equal(logits_of(engine, asked)[0], logits_of(fresh, asked)[0])
