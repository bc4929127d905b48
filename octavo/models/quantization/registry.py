"""The registry of weight formats. To add a format, write its module and list it in `FORMATS`."""

from collections.abc import Mapping
from typing import Any

from octavo.errors import NotNativeError
from octavo.models.quantization import (
    awq,
    bitsandbytes,
    compressed_tensors,
    fp4,
    fp8,
    gguf,
    gptq,
    modelopt,
)
from octavo.models.quantization.weight_format import FormatModule, WeightFormat, refuse

# The first module that claims a checkpoint gets it.
FORMATS: list[FormatModule] = [
    fp8,
    fp4,
    compressed_tensors,
    modelopt,
    gptq,
    awq,
    bitsandbytes,
    gguf,
]

# Reads a checkpoint that declares no format: its weights are floats, or FP8 with scales beside.
DEFAULT_FORMAT: WeightFormat = fp8.Fp8Format("fp8")


def read_format(config: Mapping[str, Any], modelopt_file: Mapping[str, Any]) -> WeightFormat | None:
    """Returns the format of a checkpoint's weights, or None if they are not quantised.

    `config` is config.json. `modelopt_file` is the content of hf_quant_config.json, or empty:
    ModelOpt's older exports describe their quantisation only there.
    """
    given = config.get("quantization_config") or config.get("compression_config")
    if not given:
        if not modelopt_file:
            return None
        given = {"quant_method": "modelopt", **modelopt_file}
    method = given.get("quant_method") or given.get("quant_library")
    method = method or given.get("producer", {}).get("name")
    if not method and ("load_in_4bit" in given or "load_in_8bit" in given):
        method = "bitsandbytes"
    if not method:
        refuse(f"a quantization_config of {', '.join(given)}")
    module = next((module for module in FORMATS if module.claims(method, given)), None)
    if module is None:
        refuse(method, NotNativeError)
    return module.parse(method, given)
