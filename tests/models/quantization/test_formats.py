"""Published FP8 checkpoints, each written and read back by its own library where that runs here."""

import types

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from octavo.errors import StartupError
from octavo_kernels.ops import FP8
from tests.support.engines import (
    KERNELS,
    edit_config,
    load,
    random_ids,
    relative_error,
    save_tiny,
)
from tests.support.families import save_family
from tests.support.logits import logits_at_each_position

IDS = random_ids(40)
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "initializer_range": 0.06,
}
KEPT = "model.layers.1.mlp.down_proj"  # on each format's list of unquantised layers


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].float()


def read_back(folder, config):
    return logits(
        AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, quantization_config=config
        )
    )


def rewrite(folder, convert, kept=KEPT):
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        linear = "proj.weight" in name and not name.startswith(kept)
        tensors |= convert(name, tensor) if linear else {name: tensor.clone()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def by_transformers(folder, model, **settings):
    """`quant_method: fp8`. It quantises at load only on a GPU, so its conversion is called here."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = transformers.FineGrainedFP8Config(modules_to_not_convert=["lm_head", KEPT], **settings)
    quantize = Fp8Quantize(types.SimpleNamespace(quantization_config=config))
    rewrite(folder, lambda name, tensor: quantize.convert({name: tensor}))
    edit_config(folder, quantization_config=config.to_dict())
    return read_back(folder, transformers.FineGrainedFP8Config(dequantize=True, **settings))


def by_compressed_tensors(folder, model, preset, ignore=KEPT, packing="float-quantized", **extra):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    config = quantization.QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=["lm_head", ignore], **extra
    )
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        for name in ("input_scale", "k_scale", "v_scale"):
            if hasattr(module, name):
                getattr(module, name).data.fill_(0.03)
        if hasattr(module, "weight_scale"):
            weights, scale = module.quantization_scheme.weights, module.weight_scale
            block = weights.block_structure or (1 if scale.numel() > 1 else 10**4, 10**4)
            block = (1, weights.group_size) if weights.group_size else block
            block = [min(pair) for pair in zip(block, module.weight.shape, strict=True)]
            sizes = torch.max_pool2d(module.weight.detach().abs()[None], block, ceil_mode=True)[0]
            scale.data.copy_(calculate_qparams(-sizes, sizes, weights)[0].view_as(scale))
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=packing)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return read_back(folder, transformers.CompressedTensorsConfig(dequantize=True))


def by_modelopt(folder, model, preset, beside=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    mtq.quantize(model, getattr(mtq, preset), logits)
    mtq.disable_quantizer(model, f"{KEPT}.*")
    for name, module in model.named_modules():
        if name.endswith("input_quantizer"):
            module._if_quant = False
    expected = logits(model)
    export_hf_checkpoint(model, torch.float32, export_dir=folder)
    if beside:  # older exports say so only in hf_quant_config.json
        edit_config(folder, remove=["quantization_config"])
    return expected


def from_the_spec(folder, model, described, dims, **spare):
    """For the libraries that need a GPU: a weight is its codes times `weight_scale`."""

    def convert(name, tensor):
        scale = tensor.abs().amax(dims, keepdim=dims == 1) / 448
        codes, layer = (tensor / scale).to(FP8), name.removesuffix(".weight")
        model.get_parameter(name).data = codes.float() * scale
        extras = {f"{layer}.{key}": torch.tensor(value) for key, value in spare.items()}
        return {name: codes, f"{layer}.weight_scale": scale, **extras}

    rewrite(folder, convert)
    edit_config(folder, quantization_config=described)
    return logits(model)


STATIC = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head", KEPT]}
FBGEMM = transformers.FbgemmFp8Config(modules_to_not_convert=["lm_head", KEPT]).to_dict()
WRITERS = {
    "fp8, blocks": lambda *a: by_transformers(*a),
    "fp8, blocks with power-of-two scales": lambda *a: by_transformers(*a, scale_fmt="ue8m0"),
    "fp8, tensors": lambda *a: by_transformers(*a, weight_block_size=None),
    "fp8, static": lambda *a: from_the_spec(*a, STATIC, (0, 1), input_scale=0.1, output_scale=0.1),
    "fbgemm_fp8": lambda *a: from_the_spec(*a, FBGEMM, 1, input_scale_ub=1200.0),
    "compressed-tensors, static": lambda *a: by_compressed_tensors(*a, "FP8"),
    "compressed-tensors, channels": lambda *a: by_compressed_tensors(*a, "FP8_DYNAMIC"),
    "compressed-tensors, blocks": lambda *a: by_compressed_tensors(*a, "FP8_BLOCK"),
    "modelopt, tensors": lambda *a: by_modelopt(*a, "FP8_DEFAULT_CFG"),
    "modelopt, described beside": lambda *a: by_modelopt(*a, "FP8_DEFAULT_CFG", beside=True),
    "modelopt, channels": lambda *a: by_modelopt(*a, "FP8_PER_CHANNEL_PER_TOKEN_CFG"),
    "modelopt, blocks": lambda *a: by_modelopt(*a, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"),
}


def original(folder, family="llama", **changes):
    """Each layer has a size of its own, so that a scale lent to a neighbour would show."""
    model = save_tiny(folder, family, **SIZES | changes)
    for name, parameter in model.named_parameters():
        if "proj" in name and parameter.ndim > 1:
            parameter.data *= 0.5 + torch.rand(()) + torch.linspace(0, 0.5, parameter.shape[-1])
    model.save_pretrained(folder)
    return model


def check_loads_as_it_is(folder, expected, unquantised):
    assert relative_error(unquantised, expected) > 0.03  # so requantising would show
    for kernels in KERNELS:
        engine = load(folder, kernels=kernels, dtype="float32")
        assert relative_error(logits_at_each_position(engine, IDS), expected) < 4e-3
    widened = load(folder, quantization="none", dtype="float32")
    assert relative_error(logits_at_each_position(widened, IDS), expected) < 1e-4
    assert engine.runtime.weight_bytes < 0.5 * widened.runtime.weight_bytes
    return engine


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_its_librarys_logits(tmp_path, name):
    model = original(tmp_path)
    unquantised, expected = logits(model), WRITERS[name](tmp_path, model)
    stored = load_file(tmp_path / "model.safetensors")
    assert stored["model.layers.0.mlp.down_proj.weight"].dtype == FP8
    assert stored[f"{KEPT}.weight"].dtype == torch.float32
    engine = check_loads_as_it_is(tmp_path, expected, unquantised)
    assert engine.runtime.checkpoint_format == name.partition(",")[0]


def test_the_transformers_backend_takes_integer_weights_as_that_library_loads_them(tmp_path):
    model = original(tmp_path)
    expected = by_compressed_tensors(tmp_path, model, "W8A16", packing="pack-quantized")
    engine = load(tmp_path, dtype="float32", backend="transformers")
    assert relative_error(logits_at_each_position(engine, IDS), expected) < 1e-3


def test_ragged_blocks_and_a_fused_layer_that_is_half_quantised(tmp_path):
    model = original(tmp_path, hidden_size=192, intermediate_size=450)
    unquantised = logits(model)
    expected = by_compressed_tensors(
        tmp_path, model, "FP8_BLOCK", "model.layers.0.self_attn.k_proj"
    )
    check_loads_as_it_is(tmp_path, expected, unquantised)


def test_experts_in_blocks_as_qwen3_publishes_them(tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = original(tmp_path, "qwen3_moe", **experts)
    check_loads_as_it_is(tmp_path, by_transformers(tmp_path, model), logits(model))


def test_stacked_experts_and_mamba_with_a_scale_for_each_row(tmp_path):
    model = save_family(tmp_path, "granite4-h-moe")
    unquantised, tensors = logits(model), {}
    stored = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    for name, tensor in stored.items():
        if name.endswith(("_proj.weight", "_linear.weight")):
            scale = tensor.abs().amax(-1, keepdim=True) / 448
            tensors |= {name: (tensor / scale).to(FP8), f"{name}_scale": scale}
            stored[name] = tensors[name].float() * scale
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path))
    save_file(stored | tensors, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(tmp_path, quantization_config=group(type="float", num_bits=8, strategy="channel"))
    assert relative_error(unquantised, expected) > 0.03
    assert (
        relative_error(logits_at_each_position(load(tmp_path, dtype="float32"), IDS), expected)
        < 4e-3
    )


def test_the_checkpoints_scales_reach_an_fp8_cache(tmp_path):
    """Values this small vanish at a scale of 1."""
    model = original(tmp_path)
    for layer in model.model.layers:
        layer.self_attn.v_proj.weight.data /= 2000
        layer.self_attn.o_proj.weight.data *= 2000
    model.save_pretrained(tmp_path)
    expected = from_the_spec(tmp_path, model, STATIC, (0, 1))

    def error():
        engine = load(tmp_path, kernels="reference", kv_cache_dtype="fp8")
        return relative_error(logits_at_each_position(engine, IDS), expected)

    assert error() > 0.3
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    for name in ("0.self_attn.v_scale", "1.self_attn.v_proj.v_scale"):
        tensors[f"model.layers.{name}"] = torch.tensor(2e-5)
    save_file(tensors, tmp_path / "model.safetensors")
    assert error() < 0.12


@pytest.mark.parametrize(
    "described",
    [
        {"quant_method": "compressed-tensors", "config_groups": {}, "kv_cache_scheme": {}},
        {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": None}},
    ],
)
def test_a_checkpoint_with_only_cache_scales_is_quantised_at_load(tiny, described):
    assert load(tiny, hf_overrides={"quantization_config": described}).runtime == load(tiny).runtime


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "gptq with 3 bits"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        ({"quant_method": "hqq"}, "hqq"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"bits": 4}, "quantization_config of bits"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [1, 32]}, "1x32"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "INT4_AWQ"),
        (group(type="int", num_bits=3), "int3"),
        (group(type="float", num_bits=8, symmetric=False), "asymmetric"),
        (group(type="float", num_bits=8, group_size=32), "1x32"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_a_format_that_we_cannot_read_is_named(tiny, described, named):
    with pytest.raises(StartupError, match=named):
        load(tiny, backend="native", hf_overrides={"quantization_config": described})


@pytest.mark.parametrize(
    ("suffix", "tensor", "said"),
    [
        ("weight_scale", None, "lacks"),
        ("weight_scale", torch.ones(3, 5), "fits neither"),
        ("weight_scale", torch.tensor(torch.nan), "finite"),
        ("weight", torch.full((256, 256), torch.nan).to(FP8), "NaN"),
        ("weight", torch.zeros(256, 256).to(torch.float8_e5m2), "e5m2"),
        ("pre_quant_scale", torch.ones(256), "no use"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, suffix, tensor, said):
    from_the_spec(tmp_path, original(tmp_path), STATIC, (0, 1))
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors[name := f"model.layers.0.self_attn.o_proj.{suffix}"] = tensor
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=said) as caught:
        load(tmp_path)
    assert name in str(caught.value)
