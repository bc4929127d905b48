"""config.json, read into what the decoder needs. Whatever would change the maths is refused."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.errors import StartupError
from octavo.models.formats import MODELOPT_FILE, Fp8Format, read_format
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
    "mixtral": {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen2": _QWEN,
    "qwen2_moe": _QWEN
    | {
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "qkv_bias": True,
    },
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN
    | {
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
    "smollm3": {
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "num_key_value_heads": 4,
    },
}
_BIAS_IF_ASKED = "llama", "qwen3", "qwen3_moe", "smollm3"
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
    sparse: bool  # whether experts take the MLP's place


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    choices: int  # experts for each token
    size: int
    shared_size: int  # of the expert that every token takes; 0 for none
    normalize: bool  # whether a token's weights sum to 1
    module: str = "mlp"
    projections: tuple[str, str, str] = "gate_proj", "up_proj", "down_proj"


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
    experts: ExpertsConfig | None
    stored: Fp8Format | None

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def active_layer_parameters(self) -> int:
        """What one token meets in a mean layer."""
        return self._in_layers(self.experts.choices if self.experts else 0) // len(self.layers)

    @property
    def parameters(self) -> int:
        tables = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return tables + self._in_layers(self.experts.count if self.experts else 0)

    def _in_layers(self, experts: int) -> int:
        mixture = experts * self.experts.size + self.experts.shared_size if self.experts else 0
        inner = sum(mixture if layer.sparse else self.intermediate_size for layer in self.layers)
        attention = len(self.layers) * (self.qkv_width + self.heads * self.head_dim)
        return self.hidden_size * (attention + 3 * inner)


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> ModelConfig:
    modelopt = read_json(path) if (path := folder / MODELOPT_FILE).is_file() else {}
    return parse_config(read_json(folder / "config.json") | dict(overrides or {}), modelopt)


def parse_config(raw: dict[str, Any], modelopt: Mapping[str, Any] | None = None) -> ModelConfig:
    try:
        return _parse(raw, read_format(raw, modelopt or {}))
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise StartupError(f"config.json holds a malformed value: {error}") from error


def token_ids(value: int | list[int] | None) -> tuple[int, ...]:
    """Configs give one id, a list of them or none."""
    return () if value is None else tuple(map(int, value if isinstance(value, list) else [value]))


def _parse(raw: dict[str, Any], stored: Fp8Format | None) -> ModelConfig:
    family = raw["model_type"]
    if family not in _DEFAULTS:
        raise StartupError(f"model_type {family!r} is not supported (only {', '.join(_DEFAULTS)})")
    for key, neutral in _NEUTRAL.items():
        if raw.get(key) not in (None, *neutral):
            raise StartupError(f"config.json has {key} = {raw[key]!r}, which is not supported")
    config: dict[str, Any] = {"rope_theta": 1e4, "rms_norm_eps": 1e-6} | _DEFAULTS[family] | raw
    config["num_experts"] = raw.get("num_local_experts", config.get("num_experts"))

    def size(key: str, default: int | None = None) -> int:
        value = default if default is not None and config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} = {value!r} is not a positive integer")
        return value

    hidden_size, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden_size // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide the heads, and head_dim must be even")
    attention_bias = bool(config.get("attention_bias")) and family in _BIAS_IF_ASKED
    layers = tuple(_layer(config, index) for index in range(size("num_hidden_layers")))
    sparse = any(layer.sparse for layer in layers)
    return ModelConfig(
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=layers,
        eps=float(config["rms_norm_eps"]),
        rope=read_rope(config, head_dim),
        qkv_bias=attention_bias
        or family == "qwen2"
        or (family == "qwen2_moe" and config["qkv_bias"]),
        output_bias=attention_bias,
        mlp_bias=bool(config.get("mlp_bias")) and family in ("llama", "smollm3"),
        head_norms=family in ("qwen3", "qwen3_moe"),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        eos_token_ids=token_ids(config.get("eos_token_id")),
        experts=_experts(config, size) if sparse else None,
        stored=stored,
    )


def _experts(config: dict[str, Any], size: Callable[[str], int]) -> ExpertsConfig:
    family, count, choices = config["model_type"], size("num_experts"), size("num_experts_per_tok")
    if choices > count:
        raise ValueError(f"num_experts_per_tok = {choices} is more than the {count} experts")
    if family == "mixtral":
        names = "block_sparse_moe", ("w1", "w3", "w2")
        return ExpertsConfig(count, choices, size("intermediate_size"), 0, True, *names)
    shared = family == "qwen2_moe" and config["shared_expert_intermediate_size"] != 0
    return ExpertsConfig(
        count,
        choices,
        size("moe_intermediate_size"),
        size("shared_expert_intermediate_size") if shared else 0,
        bool(config.get("norm_topk_prob")),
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
    elif family == "qwen2_moe":
        slides = switched_on and index % 2 == 0 and index < config["max_window_layers"]
    else:
        slides = switched_on if family == "qwen3_moe" else family in ("mistral", "mixtral")
    if config.get("layer_types") and family not in ("llama", "mixtral", "qwen3_moe"):
        kind = config["layer_types"][index]
        if kind not in ("full_attention", "sliding_attention"):
            raise StartupError(f"layer_types has {kind!r}, which is not supported")
        slides = kind == "sliding_attention"
    sparse = family == "mixtral" or (
        family.endswith("_moe")
        and config["num_experts"] != 0
        and index not in (config.get("mlp_only_layers") or ())
        and (index + 1) % config.get("decoder_sparse_step", 1) == 0
    )
    return LayerConfig(int(config.get("sliding_window") or 0) if slides else 0, rotary, sparse)
