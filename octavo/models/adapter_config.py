"""A PEFT adapter's files and its config. Whatever is more than plain LoRA is refused."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from octavo.errors import StartupError
from octavo.models.source import ModelSource, read_json

CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_OTHER_METHODS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "modules_to_save", "target_parameters"),
    *("layer_replication", "trainable_token_indices", "alora_invocation_tokens", "arrow_config"),
)
# Each of these moves a part of the base weights into the adapter, and changes the base.
_CHANGING_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga"


@dataclass(frozen=True)
class AdapterConfig:
    alpha: float
    alphas: dict[str, float]  # by a pattern for the end of a layer's name
    stabilized: bool

    def scale(self, layer: str, rank: int) -> float:
        own = (alpha for key, alpha in self.alphas.items() if re.match(rf"(.*\.)?({key})$", layer))
        return next(own, self.alpha) / (math.sqrt(rank) if self.stabilized else rank)


def pin_adapter(name: str, source: ModelSource) -> ModelSource:
    read_adapter_config(name, source)
    return source.pinned([CONFIG])


def read_adapter_config(name: str, source: ModelSource) -> AdapterConfig:
    if not (path := source.fetch([CONFIG]) / CONFIG).is_file():
        raise StartupError(f"adapter {name!r} has no {CONFIG} in {source.model}")
    raw = read_json(path)
    refused = [key for key in _OTHER_METHODS if raw.get(key)]
    refused += ["peft_type"] * (raw.get("peft_type") != "LORA")
    refused += ["bias"] * (raw.get("bias") not in (None, "none"))
    start = str(raw.get("init_lora_weights")).lower()
    refused += ["init_lora_weights"] * start.startswith(_CHANGING_THE_BASE)
    if refused:
        found = f"{refused[0]} = {raw.get(refused[0])!r}"
        raise StartupError(f"adapter {name!r} has {found}, and only plain LoRA is supported")
    try:
        alphas = {key: float(alpha) for key, alpha in (raw.get("alpha_pattern") or {}).items()}
        list(map(re.compile, alphas))
        return AdapterConfig(float(raw.get("lora_alpha", 8)), alphas, bool(raw.get("use_rslora")))
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise StartupError(f"{path} holds a malformed value: {error}") from error


def adapter_weights(name: str, source: ModelSource, progress: bool = False) -> Path:
    for file in _WEIGHTS:
        if (path := source.fetch([file], progress) / file).is_file():
            return path
    raise StartupError(f"adapter {name!r} has no {_WEIGHTS[0]} in {source.model}")
