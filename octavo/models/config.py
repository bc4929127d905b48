"""config.json, read into what the decoder needs. Whatever would change the maths is refused."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from octavo.errors import NotNativeError, StartupError
from octavo.models.hf_config.overrides import read_config_json
from octavo.models.layers.rope import FULL, SLIDING, Rope, read_rope, rope_type
from octavo.models.loader.source import read_json
from octavo.models.quantization.formats import MODELOPT_FILE, Fp8Format, read_format
from octavo.models.registry import FAMILIES, NEUTRAL_VALUES, Family

Size = Callable[..., int]

_LAYER_TYPES = {"attention": "full_attention", "mamba": "linear_attention"}  # Granite's own words
_FLAGS = (
    *("attention_bias", "mlp_bias", "qkv_bias", "mamba_conv_bias", "mamba_proj_bias"),
    *("tie_word_embeddings", "use_sliding_window", "norm_topk_prob"),
)


@dataclass(frozen=True)
class LayerConfig:
    window: int  # positions that attention sees; 0 for all
    rope: Rope | None
    sparse: bool  # whether experts take the MLP's place
    recurrent: bool  # whether Mamba takes attention's place


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    choices: int  # experts for each token
    size: int
    shared_size: int  # of the expert that every token takes; 0 for none
    normalize: bool  # whether a token's weights sum to 1


@dataclass(frozen=True)
class MambaConfig:
    heads: int
    head_dim: int
    state_size: int
    taps: int  # of the convolution
    conv_bias: bool
    projection_bias: bool
    step_limits: tuple[float, float]

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def channels(self) -> int:
        return self.inner + 2 * self.state_size

    @property
    def projected(self) -> int:
        return self.inner + self.channels + self.heads


@dataclass(frozen=True)
class Scales:
    """A cap c turns x into c * tanh(x / c), and 0 is none."""

    embedding: float = 1.0
    residual: float = 1.0  # of each block's output
    scores: float | None = None  # by default 1 / sqrt(head_dim)
    score_cap: float = 0.0
    logits: float = 1.0
    logit_cap: float = 0.0


@dataclass(frozen=True)
class ModelConfig:
    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    eps: float
    max_model_len: int  # the longest context, on these frequencies
    scales: Scales
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    experts: ExpertsConfig | None
    mamba: MambaConfig | None
    stored: Fp8Format | None
    multimodal: bool  # whether the text model is a part of a larger one

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(layer.rope for layer in self.layers if layer.rope))

    @property
    def active_layer_parameters(self) -> int:
        """What one token meets, for each layer with attention."""
        attending = sum(not layer.recurrent for layer in self.layers)
        return self._in_layers(self.experts.choices if self.experts else 0) // attending

    @property
    def parameters(self) -> int:
        tables = self.vocab_size * self.hidden_size * (1 if self.tied_embeddings else 2)
        return tables + self._in_layers(self.experts.count if self.experts else 0)

    def _in_layers(self, experts: int) -> int:
        mixture = experts * self.experts.size + self.experts.shared_size if self.experts else 0
        inner = sum(mixture if layer.sparse else self.intermediate_size for layer in self.layers)
        mamba = self.mamba.projected + self.mamba.inner if self.mamba else 0
        attention = self.qkv_width + self.heads * self.head_dim
        mixers = sum(mamba if layer.recurrent else attention for layer in self.layers)
        return self.hidden_size * (mixers + 3 * inner)


def read_config(
    folder: Path, overrides: Mapping[str, Any] | None = None, context: int | None = None
) -> ModelConfig:
    modelopt = read_json(path) if (path := folder / MODELOPT_FILE).is_file() else {}
    return parse_config(read_config_json(folder, overrides), modelopt, context)


def parse_config(
    raw: dict[str, Any], modelopt: Mapping[str, Any] | None = None, context: int | None = None
) -> ModelConfig:
    """LongRoPE has other frequencies for a `context` beyond the one that it was trained on."""
    with reading_config():
        text = raw
        if raw["model_type"] == "gemma3":
            # transformers' output layer is the outer model's, which applies no cap.
            outer = {"tie_word_embeddings": raw.get("tie_word_embeddings", True)}
            outer["final_logit_softcapping"] = None
            text = {"model_type": "gemma3_text"} | raw["text_config"] | outer
        if text["model_type"] not in FAMILIES:
            raise NotNativeError(f"model_type {text['model_type']!r} has no native code")
        return _parse(text, read_format(raw, modelopt or {}), text is not raw, context)


@contextlib.contextmanager
def reading_config() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise StartupError(f"config.json lacks {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise StartupError(f"config.json holds a malformed value: {error}") from error


def token_ids(value: int | list[int] | None) -> tuple[int, ...]:
    """Configs give one id, a list of them or none."""
    return () if value is None else tuple(map(int, value if isinstance(value, list) else [value]))


def _parse(
    raw: dict[str, Any], stored: Fp8Format | None, multimodal: bool, context: int | None
) -> ModelConfig:
    kind = raw["model_type"]
    family = FAMILIES[kind]
    for key, neutral in NEUTRAL_VALUES.items():
        if key not in family.reads and raw.get(key) not in (None, *neutral):
            raise StartupError(f"config.json has {key} = {raw[key]!r}, which is not supported")
    for key in _FLAGS:
        if raw.get(key) not in (None, True, False):
            raise ValueError(f"{key} = {raw[key]!r} is neither true nor false")
    if raw.get("per_layer_config"):
        raise NotNativeError("per_layer_config has no native code")
    key, known = "hidden_act", ["silu", "swish"]
    if family.gemma:
        key, known = "hidden_activation", ["gelu_pytorch_tanh", "gelu_new"]
    if raw.get(key) not in (None, *known):
        raise NotNativeError(f"{key} = {raw[key]!r} has no native code")
    config: dict[str, Any] = {"rope_theta": 1e4, "rms_norm_eps": 1e-6} | family.defaults | raw
    counts = [raw[key] for key in family.expert_count_keys if key in raw]
    config["num_experts"] = counts[0] if counts else family.defaults.get("num_experts")
    if kind == "granitemoehybrid" and raw.get("layers_block_type"):
        config["layer_types"] = raw["layers_block_type"]

    def size(key: str, default: int | None = None) -> int:
        value = default if default is not None and config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} = {value!r} is not a positive integer")
        return value

    hidden_size, heads = size("hidden_size"), size("num_attention_heads")
    kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden_size // heads)
    if heads % kv_heads or head_dim % 2:
        raise ValueError("num_key_value_heads must divide the heads, and head_dim must be even")
    attention_bias = "attention_bias" in family.reads and bool(config.get("attention_bias"))
    ropes = _ropes(config, head_dim, context)
    layers = tuple(_layer(config, index, *ropes) for index in range(size("num_hidden_layers")))
    if all(layer.recurrent for layer in layers):
        raise NotNativeError("a model with no attention layer has no native code")
    dense = "shared_intermediate_size" if kind == "granitemoehybrid" else "intermediate_size"
    return ModelConfig(
        family=family,
        vocab_size=size("vocab_size"),
        hidden_size=hidden_size,
        intermediate_size=size(dense),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=layers,
        eps=float(config["rms_norm_eps"]),
        max_model_len=ropes[0].max_model_len,
        scales=_scales(config, family),
        qkv_bias=attention_bias or kind == "qwen2" or (kind == "qwen2_moe" and config["qkv_bias"]),
        output_bias=attention_bias,
        mlp_bias="mlp_bias" in family.reads and bool(config.get("mlp_bias")),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        experts=_experts(config, size) if any(layer.sparse for layer in layers) else None,
        mamba=_mamba(config, size) if any(layer.recurrent for layer in layers) else None,
        stored=stored,
        multimodal=multimodal,
    )


def _ropes(config: dict[str, Any], head_dim: int, context: int | None) -> tuple[Rope, Rope]:
    """Of the layers that see everything, and of those with a window."""
    scaling, parameters = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if config["model_type"] != "gemma3_text":
        theta = parameters.get("rope_theta")
        if scaling and "rope_theta" not in scaling and theta not in (None, config["rope_theta"]):
            raise StartupError(
                f"config.json has rope_theta = {theta} in rope_parameters, which transformers "
                f"""drops beside rope_scaling: give --hf-overrides '{{"rope_theta": {theta}}}'"""
            )
        return (rope := read_rope(config, head_dim, context)), rope
    if unknown := parameters.keys() - {FULL, SLIDING}:
        raise ValueError(f"rope_parameters has {min(unknown)!r}, which is no type of layer")
    stated = rope_type(parameters.get(FULL) or {})
    if "type" in scaling and "rope_type" not in scaling and (kind := scaling["type"]) != stated:
        raise StartupError(
            f"config.json has type = {kind!r} in rope_scaling, which transformers drops for Gemma "
            f"""3: give --hf-overrides '{{"rope_scaling": {{"rope_type": "{kind}"}}}}'"""
        )
    return read_rope(config, head_dim, context, FULL), read_rope(config, head_dim, context, SLIDING)


def _scales(config: dict[str, Any], family: Family) -> Scales:
    if family.gemma:
        return Scales(
            embedding=math.sqrt(config["hidden_size"]),
            scores=1 / math.sqrt(config["query_pre_attn_scalar"]),
            score_cap=float(config.get("attn_logit_softcapping") or 0),
            logit_cap=float(config.get("final_logit_softcapping") or 0),
        )
    if "logits_scaling" not in family.reads:
        return Scales()
    if not (scores := float(config["attention_multiplier"])) > 0:
        raise ValueError(f"attention_multiplier = {scores} is not positive")
    return Scales(
        embedding=float(config["embedding_multiplier"]),
        residual=float(config["residual_multiplier"]),
        scores=scores,
        logits=1 / float(config["logits_scaling"]),
    )


def _experts(config: dict[str, Any], size: Size) -> ExpertsConfig:
    kind, count, choices = config["model_type"], size("num_experts"), size("num_experts_per_tok")
    if choices > count:
        raise ValueError(f"num_experts_per_tok = {choices} is more than the {count} experts")
    if not kind.startswith("qwen"):
        shared = size("shared_intermediate_size") if kind == "granitemoehybrid" else 0
        return ExpertsConfig(count, choices, size("intermediate_size"), shared, True)
    shared = kind == "qwen2_moe" and config["shared_expert_intermediate_size"] != 0
    return ExpertsConfig(
        count,
        choices,
        size("moe_intermediate_size"),
        size("shared_expert_intermediate_size") if shared else 0,
        bool(config.get("norm_topk_prob")),
    )


def _mamba(config: dict[str, Any], size: Size) -> MambaConfig:
    if size("mamba_n_groups") != 1:
        raise NotNativeError(f"mamba_n_groups = {config['mamba_n_groups']} has no native code")
    heads, inner = size("mamba_n_heads"), int(config["mamba_expand"] * config["hidden_size"])
    if inner % heads or config.get("mamba_d_head", "auto") not in ("auto", inner // heads):
        raise ValueError("mamba_n_heads * mamba_d_head is not mamba_expand * hidden_size")
    # transformers writes infinity as {"__float__": "Infinity"}.
    least, most = (
        float(limit["__float__"] if isinstance(limit, dict) else limit)
        for limit in config.get("time_step_limit") or (0, math.inf)
    )
    return MambaConfig(
        heads=heads,
        head_dim=inner // heads,
        state_size=size("mamba_d_state"),
        taps=size("mamba_d_conv"),
        conv_bias=bool(config["mamba_conv_bias"]),
        projection_bias=bool(config.get("mamba_proj_bias")),
        step_limits=(least, most),
    )


def _layer(config: dict[str, Any], index: int, full: Rope, local: Rope) -> LayerConfig:
    kind, rotary = config["model_type"], True
    switched_on = config.get("use_sliding_window", False)
    recurrent = hybrid = kind == "granitemoehybrid"
    if kind == "smollm3":
        if listed := config.get("no_rope_layers"):
            rotary = bool(listed[index])  # despite its name, 1 marks a layer that rotates
        else:
            rotary = (index + 1) % config.get("no_rope_layer_interval", 4) != 0
        slides = switched_on and not rotary
    elif kind in ("qwen2", "qwen3"):
        slides = switched_on and index >= config["max_window_layers"]
    elif kind == "qwen2_moe":
        slides = switched_on and index % 2 == 0 and index < config["max_window_layers"]
    elif kind == "gemma2":
        slides = index % 2 == 0
    elif kind == "gemma3_text":
        slides = (index + 1) % config["sliding_window_pattern"] != 0
    else:
        slides = switched_on if kind == "qwen3_moe" else kind in ("mistral", "mixtral", "phi3")
    deaf = "llama", "mixtral", "qwen3_moe", "phi3", "granite", "granitemoe"
    if (types := config.get("layer_types")) and kind not in deaf:
        given = _LAYER_TYPES.get(types[index], types[index]) if hybrid else types[index]
        if given not in ("full_attention", "linear_attention" if hybrid else "sliding_attention"):
            raise StartupError(f"layer_types has {given!r}, which is not supported")
        slides, recurrent = given == "sliding_attention", given == "linear_attention"
    if hybrid:
        rotary = not recurrent and config.get("position_embedding_type") == "rope"
    sparse = kind == "mixtral" or (kind.startswith("granitemoe") and bool(config["num_experts"]))
    sparse |= (
        kind.endswith("_moe")
        and config["num_experts"] != 0
        and index not in (config.get("mlp_only_layers") or ())
        and (index + 1) % config.get("decoder_sparse_step", 1) == 0
    )
    if kind.startswith("qwen") and not switched_on:  # whatever layer_types says
        slides = False
    if (window := int(config.get("sliding_window") or 0) if slides else 0) < 0:
        raise ValueError(f"sliding_window = {window} is negative")
    return LayerConfig(window, (local if slides else full) if rotary else None, sparse, recurrent)
