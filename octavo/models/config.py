"""config.json, read into what the decoder needs. Whatever would change the maths is refused."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.errors import StartupError
from octavo.models.rope import Rope, read_rope
from octavo.models.source import read_json

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
# What each family assumes where its config.json is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    },
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "smollm3": {
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
    },
}
# Keys of neighbouring architectures, each with the values that leave a Llama as it is.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "partial_rotary_factor": (1,),
    "attention_multiplier": (),
    "embedding_multiplier": (1,),
    "residual_multiplier": (1,),
    "logits_scaling": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "clip_qkv": (),
    "dual_chunk_attention_config": (),
}


@dataclass(frozen=True)
class LayerConfig:
    window: int  # positions that attention sees; 0 for all
    rotary: bool


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    eps: float
    rope: Rope
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_parameters(self) -> int:
        widths = self.qkv_width + self.heads * self.head_dim + 3 * self.intermediate_size
        return self.hidden_size * widths

    @property
    def parameters(self) -> int:
        table = self.vocab_size * self.hidden_size
        return len(self.layers) * self.layer_parameters + table * (1 if self.tied_embeddings else 2)


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    raw = read_json(folder / "config.json") | dict(overrides or {})
    try:
        return _parse(raw)
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        raise StartupError(f"config.json holds a malformed value: {error}") from error


def token_ids(value: int | list[int] | None) -> tuple[int, ...]:
    """Configs give one id, a list of them or none."""
    return () if value is None else tuple(map(int, value if isinstance(value, list) else [value]))


def _parse(raw: dict[str, Any]) -> ModelConfig:
    family = raw["model_type"]
    if family not in _DEFAULTS:
        raise StartupError(f"model_type {family!r} is not supported (only {', '.join(_DEFAULTS)})")
    if quantized := raw.get("quantization_config"):
        raise StartupError(
            f"quantization_config ({quantized.get('quant_method')}) is not supported: "
            "serve the unquantised checkpoint, which is quantised at load"
        )
    for key, neutral in _NEUTRAL.items():
        if raw.get(key) not in (None, *neutral):
            raise StartupError(f"config.json has {key} = {raw[key]!r}, which is not supported")
    config: dict[str, Any] = {"rope_theta": 1e4, "rms_norm_eps": 1e-6} | _DEFAULTS[family] | raw

    def size(key: str, default: int | None = None) -> int:
        value = default if default is not None and config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} = {value!r} is not a positive integer")
        return value

    hidden_size, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden_size // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide the heads, and head_dim must be even")
    attention_bias = bool(config.get("attention_bias")) and family not in ("mistral", "qwen2")
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=tuple(_layer(config, index) for index in range(size("num_hidden_layers"))),
        eps=float(config["rms_norm_eps"]),
        rope=read_rope(config, head_dim),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=bool(config.get("mlp_bias")) and family in ("llama", "smollm3"),
        head_norms=family == "qwen3",
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        eos_token_ids=token_ids(config.get("eos_token_id")),
    )


def _layer(config: dict[str, Any], index: int) -> LayerConfig:
    family, rotary = config["model_type"], True
    switched_on = config.get("use_sliding_window", False)
    if family == "smollm3":
        if listed := config.get("no_rope_layers"):
            rotary = bool(listed[index])  # despite its name, 1 marks a layer that rotates
        else:
            rotary = (index + 1) % config.get("no_rope_layer_interval", 4) != 0
        slides = switched_on and not rotary
    elif family in ("qwen2", "qwen3"):
        slides = switched_on and index >= config["max_window_layers"]
    else:
        slides = family == "mistral"
    if config.get("layer_types") and family != "llama":
        kind = config["layer_types"][index]
        if kind not in ("full_attention", "sliding_attention"):
            raise StartupError(f"layer_types has {kind!r}, which is not supported")
        slides = kind == "sliding_attention"
    return LayerConfig(int(config.get("sliding_window") or 0) if slides else 0, rotary)
