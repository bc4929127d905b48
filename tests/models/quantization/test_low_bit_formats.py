"""Integer and 4-bit checkpoints, each written by its own library where that runs here."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from octavo.errors import StartupError
from octavo.models.loader.source import ModelSource
from octavo.models.quantization.export import export
from tests.models.quantization.test_formats import IDS, KEPT, SIZES, logits, rewrite
from tests.support.engines import KERNELS, NATIVE, edit_config, load, relative_error, save_tiny
from tests.support.families import save_family
from tests.support.logits import logits_at_each_position


def by_compressed_tensors(folder, model, preset, **changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = weights = quantization.QuantizationArgs(
        **scheme.weights.model_dump() | changes
    )
    scheme.input_activations = None
    config = quantization.QuantizationConfig(
        config_groups={"all": scheme}, ignore=["lm_head", KEPT]
    )
    quantization.apply_quantization_config(model, config)
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        groups = module.weight.detach().unflatten(1, (module.weight_scale.shape[1], -1))
        overall = None
        if hasattr(module, "weight_global_scale"):
            overall = module.weight_global_scale.data = generate_gparam(*groups.aminmax())
        scale, zero = calculate_qparams(*groups.aminmax(dim=2), weights, overall)
        module.weight_scale.data.copy_(scale)
        if not weights.symmetric:
            module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return logits(model.float())


def by_bitsandbytes(folder, model, form, **options):
    import bitsandbytes

    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=form, **options)
    stored = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu"
    )
    stored.save_pretrained(folder)
    for name, weight in stored.named_parameters():
        if state := getattr(weight, "quant_state", None):
            model.get_parameter(name).data = bitsandbytes.functional.dequantize_4bit(
                weight.data, state
            )
    return logits(model)


def by_modelopt(folder, model):
    """Its calibration needs a GPU, but its tensor class does not."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def convert(name, tensor):
        packed, scale, overall = NVFP4QTensor.quantize(tensor, 16)
        scales = {"scale": scale, "double_scale": overall, "block_sizes": {-1: 16}}
        model.get_parameter(name).data = packed.dequantize(torch.float32, **scales)
        return {name: packed._quantized_data, f"{name}_scale": scale, f"{name}_scale_2": overall}

    rewrite(folder, convert)
    edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    return logits(model)


def words(codes, bits, order=None):
    """Packs the last dimension into 32-bit words, the first code in the lowest bits."""
    grouped = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (grouped << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def from_the_spec(folder, model, method, bits=4, group=64, desc_act=False, version="gptq"):
    """For the libraries that need a GPU: a weight is (code - zero point) * scale."""

    def convert(name, tensor):
        layer, inputs, top = name.removesuffix(".weight"), tensor.shape[1], 2**bits - 1
        seeded = torch.Generator().manual_seed(inputs)  # layers with one input have one order
        order = torch.randperm(inputs, generator=seeded) if desc_act else torch.arange(inputs)
        index = order.argsort() // (group if group > 0 else inputs)
        lowest, highest = tensor[:, order].unflatten(1, (int(index.max()) + 1, -1)).aminmax(dim=2)
        scales = ((highest - lowest) / top).half()
        zeros = (-lowest / scales).round().clamp(1, top)
        codes = (tensor / scales[:, index] + zeros[:, index]).round().clamp(0, top)
        model.get_parameter(name).data = (codes - zeros[:, index]) * scales[:, index]
        if method == "awq":
            nibbles = [0, 2, 4, 6, 1, 3, 5, 7]
            own = {"qweight": words(codes.T, 4, nibbles), "qzeros": words(zeros.T, 4, nibbles)}
        else:
            stored_zeros = zeros.T - (1 if version == "gptq" else 0)
            own = {"qweight": words(codes, bits).T.contiguous(), "g_idx": index.int()}
            own |= {"qzeros": words(stored_zeros, bits), "bias": torch.zeros(len(tensor))}
        return {f"{layer}.{k}": v for k, v in (own | {"scales": scales.T.contiguous()}).items()}

    rewrite(folder, convert)
    described = {"quant_method": method, "bits": bits, "group_size": group, "desc_act": desc_act}
    edit_config(folder, quantization_config=described | {"checkpoint_format": version})
    return logits(model)


CASES = {
    "W4A16": (by_compressed_tensors, ["W4A16"], {}, "int4"),
    "W4A16, zero points": (by_compressed_tensors, ["W4A16_ASYM"], {"group_size": 32}, "int4"),
    "W8A16": (by_compressed_tensors, ["W8A16"], {}, "int8"),
    "W8A8": (by_compressed_tensors, ["W8A8"], {}, "int8"),
    "NVFP4": (by_compressed_tensors, ["NVFP4A16"], {}, "nvfp4"),
    "MXFP4": (by_compressed_tensors, ["MXFP4A16"], {}, "mxfp4"),
    "ModelOpt's NVFP4": (by_modelopt, [], {}, "nvfp4"),
    "nf4": (by_bitsandbytes, ["nf4"], {"bnb_4bit_use_double_quant": True}, "nf4"),
    "fp4": (by_bitsandbytes, ["fp4"], {}, "fp4"),
    "AWQ": (from_the_spec, ["awq"], {}, "int4"),
    "GPTQ": (from_the_spec, ["gptq"], {"group": -1}, "int4"),
    "GPTQ, activation order": (from_the_spec, ["gptq"], {"desc_act": True}, "int4"),
    "GPTQ, 2 bits": (from_the_spec, ["gptq"], {"bits": 2}, "int2"),
    "GPTQ v2, 8 bits": (from_the_spec, ["gptq"], {"bits": 8, "version": "gptq_v2"}, "int8"),
}


def check(folder, expected, **settings):
    """The reference is exact but for its 11-bit scales. The C++ kernels round activations too."""
    for kernels in KERNELS:
        engine = load(folder, kernels=kernels, dtype="float32", **settings)
        error = relative_error(logits_at_each_position(engine, IDS), expected)
        assert error < (0.008 if kernels == "reference" else 0.04), kernels
    return engine


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_gives_the_logits_of_its_dequantised_weights(tmp_path, case):
    write, arguments, options, weight_type = CASES[case]
    model = save_tiny(tmp_path, **SIZES)
    weights = sum(each.numel() for name, each in model.named_parameters() if "proj" in name)
    expected = write(tmp_path, model, *arguments, **options)
    runtime = check(tmp_path, expected).runtime
    assert (runtime.backend, runtime.quantization) == ("native", weight_type)
    allowed = 2 if weight_type == "int2" else 1.15  # the kernels' narrowest codes have 4 bits
    size = (tmp_path / "model.safetensors").stat().st_size
    assert runtime.weight_bytes < allowed * size and size < 3.5 * weights
    widened = load(tmp_path, quantization="none", dtype="float32")
    assert relative_error(logits_at_each_position(widened, IDS), expected) < 0.008


def test_an_int8_checkpoint_takes_int8_activations_when_asked(tmp_path):
    expected = by_compressed_tensors(tmp_path, save_tiny(tmp_path, **SIZES), "W8A8")
    assert check(tmp_path, expected, quantization="w8a8").runtime.quantization == "w8a8"
    for kernels in NATIVE:
        asked, plain = (
            logits_at_each_position(load(tmp_path, kernels=kernels, **settings), IDS)
            for settings in ({"quantization": "w8a8"}, {})
        )
        assert 0 < relative_error(asked, plain) < 0.04


@pytest.mark.parametrize("case", ["nf4", "W4A16"])
def test_a_four_bit_checkpoint_refuses_to_be_quantised_again(tmp_path, case):
    write, arguments, options, _ = CASES[case]
    write(tmp_path, save_tiny(tmp_path, **SIZES), *arguments, **options)
    for quantization in "int8", "w8a8":
        with pytest.raises(StartupError, match="quantised already"):
            load(tmp_path, quantization=quantization)


def test_nf4_at_load_has_the_weights_that_bitsandbytes_stores(tmp_path):
    plain, model = tmp_path / "plain", save_tiny(tmp_path / "stored", **SIZES)
    model.save_pretrained(plain)
    expected = by_bitsandbytes(tmp_path / "stored", model, "nf4")
    engine = load(plain, quantization="nf4", kernels="reference")
    assert engine.runtime.backend == "native"
    # Only its embedding and output layer differ: they are int8.
    assert relative_error(logits_at_each_position(engine, IDS), expected) < 0.025


def test_gpt_oss_experts_in_mxfp4_match_transformers_reading_of_them(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = save_family(tmp_path, "gpt-oss", hidden_size=96, intermediate_size=64)
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        model.get_parameter(name).data = convert_moe_packed_tensors(
            blocks, scales, dtype=torch.float32
        )
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert check(tmp_path, logits(model)).runtime.quantization == "mxfp4"


def test_an_int4_export_is_read_by_compressed_tensors_and_by_us_as_the_same_weights(tmp_path):
    plain, out = tmp_path / "plain", tmp_path / "out"
    full = logits(save_tiny(plain, **SIZES))
    export(ModelSource(str(plain)), out, "int4")
    groups = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"]
    assert [each["weights"]["num_bits"] for each in groups.values()] == [4, 8]
    expected = logits(AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32))
    check(out, expected)
    at_load = logits_at_each_position(load(plain, quantization="int4"), IDS)
    assert relative_error(at_load, expected) < 0.6 * relative_error(expected, full) < 0.15


@pytest.mark.parametrize(
    ("suffix", "tensor", "said"),
    [
        ("qzeros", None, "lacks"),
        ("qweight", torch.zeros(33, 256, dtype=torch.int32), "does not hold 256 codes"),
        ("scales", torch.ones(4, 255), "do not fit"),
        ("scales", torch.full((4, 256), torch.inf), "NaN or infinite"),
        ("g_idx", torch.full((256,), 9), "g_idx"),
    ],
)
def test_a_damaged_layer_is_named(tmp_path, suffix, tensor, said):
    from_the_spec(tmp_path, save_tiny(tmp_path, **SIZES), "gptq")
    tensors = {k: v.clone() for k, v in load_file(tmp_path / "model.safetensors").items()}
    tensors[f"model.layers.0.self_attn.o_proj.{suffix}"] = tensor
    save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / "model.safetensors")
    with pytest.raises(StartupError, match=said) as caught:
        load(tmp_path)
    assert "model.layers.0.self_attn.o_proj" in str(caught.value)
