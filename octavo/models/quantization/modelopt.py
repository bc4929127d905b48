"""Loads the FP8 checkpoints of NVIDIA's ModelOpt. `fp8.py` reads their tensors."""

from octavo.models.quantization.fp8 import Fp8Format
from octavo.models.quantization.weight_format import QuantConfig, refuse

MODELOPT_FILE = "hf_quant_config.json"  # beside config.json
# Each supported `quant_algo`, with the blocks that its scales cover.
_BLOCKS = {"FP8": (), "FP8_PER_CHANNEL_PER_TOKEN": (), "FP8_PB_WO": ((128, 128),)}


def claims(method: str, config: QuantConfig) -> bool:
    return method == "modelopt"


def parse(method: str, config: QuantConfig) -> Fp8Format | None:
    """Returns None if only the KV cache has scales."""
    algorithm = config.get("quantization", config).get("quant_algo")
    if algorithm is None:
        return None
    if str(algorithm).upper() not in _BLOCKS:
        refuse(f"modelopt {algorithm}")
    return Fp8Format(method, _BLOCKS[algorithm.upper()])
