"""A PEFT adapter's files and its config. Whatever is more than plain LoRA is refused."""

import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path

from octavo.errors import StartupError
from octavo.models.loader.source import ModelSource, read_json

logger = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_MORE_THAN_LORA = (
    *("lora_bias", "modules_to_save", "target_parameters", "layer_replication"),
    *("trainable_token_indices", "alora_invocation_tokens"),
)
# PEFT keeps gaining variants, each under such a key. Only those known to be harmless pass.
_VARIANT = re.compile(r"use_(?!rslora$).*|(?!(eva|velora|megatron|runtime)_config$).*_config")
# The others move a part of the base weights into the adapter, and so change the base.
_PLAIN_STARTS = "true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"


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
    refused = [k for k, on in raw.items() if on and (k in _MORE_THAN_LORA or _VARIANT.fullmatch(k))]
    refused += ["peft_type"] * (raw.get("peft_type") != "LORA")
    refused += ["bias"] * (raw.get("bias") not in (None, "none"))
    start = str(raw.get("init_lora_weights")).lower()
    refused += ["init_lora_weights"] * (start not in _PLAIN_STARTS)
    if refused:
        found = f"{refused[0]} = {raw.get(refused[0])!r}"
        raise StartupError(f"adapter {name!r} has {found}, and only plain LoRA is supported")
    try:
        alphas = {key: float(alpha) for key, alpha in (raw.get("alpha_pattern") or {}).items()}
        list(map(re.compile, alphas))
        return AdapterConfig(float(raw.get("lora_alpha", 8)), alphas, bool(raw.get("use_rslora")))
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise StartupError(f"{path} holds a malformed value: {error}") from error


def warn_of_other_base(name: str, source: ModelSource, model: str) -> None:
    """Warns if the adapter names a base other than `model`, which may be a renamed copy of it."""
    base = read_json(source.fetch([CONFIG]) / CONFIG).get("base_model_name_or_path")
    if base and Path(str(base)).name.lower() != Path(model).name.lower():
        logger.warning("adapter %r was trained on %s, but is served on %s", name, base, model)


def adapter_weights(name: str, source: ModelSource, progress: bool = False) -> Path:
    for file in _WEIGHTS:
        if (path := source.fetch([file], progress) / file).is_file():
            return path
    raise StartupError(f"adapter {name!r} has no {_WEIGHTS[0]} in {source.model}")
