"""Loads the checkpoints of NVIDIA's ModelOpt. `fp8.py` and `fp4.py` read their tensors."""

from octavo.models.quantization.fp4 import Fp4Format
from octavo.models.quantization.fp8 import Fp8Format
from octavo.models.quantization.weight_format import QuantConfig, refuse

MODELOPT_FILE = "hf_quant_config.json"  # beside config.json
# Each supported `quant_algo`, with the blocks that its scales cover.
_BLOCKS = {"FP8": (), "FP8_PER_CHANNEL_PER_TOKEN": (), "FP8_PB_WO": ((128, 128),)}


def claims(method: str, config: QuantConfig) -> bool:
    return method == "modelopt"


def parse(method: str, config: QuantConfig) -> Fp8Format | Fp4Format | None:
    """Returns None if only the KV cache has scales."""
    algorithm = config.get("quantization", config).get("quant_algo")
    if algorithm is None:
        return None
    if str(algorithm).upper() in ("NVFP4", "W4A16_NVFP4"):
        return Fp4Format(method, "nvfp4")
    if str(algorithm).upper() not in _BLOCKS:
        refuse(f"modelopt {algorithm}")
    return Fp8Format(method, _BLOCKS[algorithm.upper()])
