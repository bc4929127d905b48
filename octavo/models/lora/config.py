"""Finds a PEFT adapter's files and reads its config, without torch. Only plain LoRA is accepted."""

import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path

from octavo.errors import StartupError, as_startup_error
from octavo.models.loader.source import ModelSource, read_json

logger = logging.getLogger(__name__)

CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
# The keys of PEFT's features that go beyond plain LoRA.
_UNSUPPORTED = (
    *("lora_bias", "modules_to_save", "target_parameters", "layer_replication"),
    *("trainable_token_indices", "alora_invocation_tokens"),
)
# PEFT keeps gaining variants, each under such a key. Only those known to be harmless pass.
_VARIANT = re.compile(r"use_(?!rslora$).*|(?!(eva|velora|megatron|runtime)_config$).*_config")
# The supported values of init_lora_weights.
# The others move a part of the base weights into the adapter, and so change the base.
_PLAIN_INITS = "true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora"


@dataclass(frozen=True)
class AdapterConfig:
    """What adapter_config.json says about the scale of an adapter's updates."""

    alpha: float
    alphas: dict[str, float]  # overrides of alpha, by a pattern for the end of a layer's name
    use_rslora: bool

    def scale(self, layer: str, rank: int) -> float:
        """Returns the factor of a layer's B @ A: alpha / rank, or alpha / sqrt(rank) in rsLoRA."""
        own = (alpha for key, alpha in self.alphas.items() if re.match(rf"(.*\.)?({key})$", layer))
        return next(own, self.alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def pin_adapter(name: str, source: ModelSource) -> ModelSource:
    """Checks an adapter's config, and returns its source pinned as by `ModelSource.pinned`."""
    read_adapter_config(name, source)
    return source.pinned([CONFIG])


def read_adapter_config(name: str, source: ModelSource) -> AdapterConfig:
    """Reads adapter_config.json. Raises `StartupError`, naming the key, unless it is plain LoRA."""
    if not (path := source.fetch([CONFIG]) / CONFIG).is_file():
        raise StartupError(f"adapter {name!r} has no {CONFIG} in {source.model}")
    raw = read_json(path)
    refused = [k for k, on in raw.items() if on and (k in _UNSUPPORTED or _VARIANT.fullmatch(k))]
    if raw.get("peft_type") != "LORA":
        refused.append("peft_type")
    if raw.get("bias") not in (None, "none"):
        refused.append("bias")
    if str(raw.get("init_lora_weights")).lower() not in _PLAIN_INITS:
        refused.append("init_lora_weights")
    if refused:
        found = f"{refused[0]} = {raw.get(refused[0])!r}"
        raise StartupError(f"adapter {name!r} has {found}, and only plain LoRA is supported")
    malformed = f"{path} holds a malformed value"
    with as_startup_error(malformed, TypeError, ValueError, AttributeError, re.error):
        alphas = {key: float(alpha) for key, alpha in (raw.get("alpha_pattern") or {}).items()}
        for pattern in alphas:
            re.compile(pattern)
        return AdapterConfig(float(raw.get("lora_alpha", 8)), alphas, bool(raw.get("use_rslora")))


def warn_of_other_base(name: str, source: ModelSource, model: str) -> None:
    """Warns if the adapter names a base other than `model`.

    This is no error, since `model` may be a renamed copy of that base.
    """
    base = read_json(source.fetch([CONFIG]) / CONFIG).get("base_model_name_or_path")
    if base and Path(str(base)).name.lower() != Path(model).name.lower():
        logger.warning("adapter %r was trained on %s, but is served on %s", name, base, model)


def adapter_weights(name: str, source: ModelSource, progress: bool = False) -> Path:
    """Downloads the adapter's weights if need be, and returns their file."""
    for file in _WEIGHTS:
        if (path := source.fetch([file], progress) / file).is_file():
            return path
    raise StartupError(f"adapter {name!r} has no {_WEIGHTS[0]} in {source.model}")


def adapter_hash(name: str, source: ModelSource) -> str:
    """Returns a hash of an adapter's weights and scales."""
    from octavo import fingerprint  # the GPU tests run without xxhash

    files = fingerprint.of_files([adapter_weights(name, source)])
    return fingerprint.digest(read_adapter_config(name, source), files)
