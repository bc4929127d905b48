"""Weights and adapters that are written in place give the bits of a fresh engine."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

from octavo.errors import StartupError
from octavo.models.loader.source import ModelSource
from tests.support.engines import (
    edit_config,
    load,
    logits_of,
    random_ids,
    relative_error,
    request,
    save_tiny,
)
from tests.support.families import FAMILIES, save_family
from tests.support.versions import save_lora, save_trained

UP = "model.layers.1.mlp.up_proj.weight"


def logits(engine, adapter=None):
    asked = request("target", random_ids(40), 2, temperature=0)
    return logits_of(engine, dataclasses.replace(asked, adapter=adapter))[0]


def update(engine, folder):
    engine.weights.write(engine.weights.stage_folder(ModelSource(str(folder))))
    engine.scheduler.prefix_cache.reset()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_takes_new_weights_beside_empty_adapter_slots(family, tmp_path):
    save_family(old := tmp_path / "old", family)
    new = save_trained(old, tmp_path / "new")
    engine = load(old, max_loras=1)
    before = logits(engine)
    assert torch.equal(before, logits(load(old)))
    update(engine, new)
    assert torch.equal(logits(engine), logits(load(new))) and not torch.equal(
        logits(engine), before
    )


@pytest.mark.parametrize(
    "settings",
    [{"quantization": kind} for kind in ("none", "int8", "w8a8", "int4", "nf4")]
    + [{"kernels": "reference"}],
    ids=str,
)
def test_every_weight_type_is_quantised_in_place_from_files_or_tensors(settings, tmp_path):
    save_tiny(old := tmp_path / "old", hidden_size=192, intermediate_size=128)
    new = save_trained(old, tmp_path / "new")
    engine = load(old, **settings)
    before = logits(engine)
    update(engine, new)
    assert torch.equal(logits(engine), logits(load(new, **settings)))
    engine.weights.write(engine.weights.stage_tensors(load_file(old / "model.safetensors")))
    engine.scheduler.prefix_cache.reset()
    assert torch.equal(logits(engine), before)


@pytest.mark.parametrize("kernels", [None, "reference"])
def test_an_adapter_in_any_slot_equals_one_loaded_at_the_start(tiny, tmp_path, kernels):
    a, b = (ModelSource(str(save_lora(tiny, tmp_path / f"{i}", i, 3 * i))) for i in (1, 2))
    settings = {"max_loras": 2, "kernels": kernels, "quantization": "none"}
    engine, fresh = load(tiny, **settings), load(tiny, lora_modules={"b": b, "a": a}, **settings)
    base = logits(engine)
    for slot, name, source in [(2, "a", a), (0, "old", a), (0, "b", b)]:
        engine.weights.adapters.write(slot, name, engine.weights.stage_adapter(name, source))
    for name in "ab":
        assert torch.equal(logits(engine, name), logits(fresh, name))
    static = logits(load(tiny, lora_modules={"a": a}, quantization="none"), "a")
    assert relative_error(logits(engine, "a"), static) < 2e-2 < relative_error(base, static)
    assert torch.equal(logits(engine), base)
    wide = ModelSource(str(save_lora(tiny, tmp_path / "wide", rank=17)))
    with pytest.raises(StartupError, match=r"rank 17 in .*, and max_lora_rank is 16"):
        engine.weights.stage_adapter("wide", wide)


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({UP: None}, f"lacks {UP}"),
        ({UP: torch.zeros(3, 3)}, r"is \[3, 3\]"),
        ({UP: torch.zeros(150, 72, dtype=torch.int64)}, "int64"),
        ({"model.norm.weight": torch.full((72,), torch.nan)}, "holds NaN"),
        ({"lm_head.weight": torch.full((301, 72), -torch.inf)}, "or infinity"),
        ({"value_head.weight": torch.zeros(1)}, "has no use for"),
        ({"model.layers.0.self_attn.k_scale": torch.tensor(2.0)}, "need a restart"),
    ],
)
def test_bad_weights_are_refused_before_any_is_written(tiny, tmp_path, replaced, message):
    engine = load(tiny, kv_cache_dtype="fp8", disable_prefix_caching=True)
    before = logits(engine)
    with pytest.raises(StartupError, match=message):
        update(engine, save_trained(tiny, tmp_path / "new", **replaced))
    assert torch.equal(logits(engine), before)


def test_a_config_that_differs_is_refused(tiny, tmp_path):
    edit_config(new := save_trained(tiny, tmp_path / "new"), rms_norm_eps=0.1)
    with pytest.raises(StartupError, match="differs in eps"):
        update(load(tiny), new)
