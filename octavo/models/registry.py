"""The native architectures: what each assumes where config.json is silent, and its tensor names."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

# Keys of neighbouring architectures, each with the values that leave a Llama as it is.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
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


class MlpNames(NamedTuple):
    """Where `gate` and `up` are one name, that tensor holds the gates and then what they gate."""

    module: str = "mlp"
    gate: str = "gate_proj"
    up: str = "up_proj"
    down: str = "down_proj"


class ExpertNames(NamedTuple):
    each: MlpNames = MlpNames()
    router: str = "gate"
    stacked: bool = False  # whether one tensor holds a projection of all experts
    shared: MlpNames = MlpNames("mlp.shared_expert")
    shared_gate: str | None = "shared_expert_gate"


@dataclass(frozen=True)
class Family:
    defaults: dict[str, Any] = field(repr=False)
    reads: tuple[str, ...] = ()  # keys that change the maths, and that other families lack
    mlp: MlpNames = MlpNames()  # noqa: RUF009
    experts: ExpertNames = ExpertNames()  # noqa: RUF009
    # Where two of these are given, transformers takes the first.
    expert_count_keys: tuple[str, ...] = field(default=("num_local_experts",), repr=False)
    fused_qkv: bool = False
    head_norms: bool = False
    gemma: bool = False  # GELU, a scaled embedding, norms on both sides of a block, weights less 1


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_CAPS = "attn_logit_softcapping", "final_logit_softcapping"
_MULTIPLIERS = (
    "attention_multiplier",
    "embedding_multiplier",
    "residual_multiplier",
    "logits_scaling",
)
_GRANITE = {"max_position_embeddings": 2048} | dict.fromkeys(_MULTIPLIERS, 1.0)
_GRANITE_MOE = _GRANITE | {"num_experts": 8, "num_experts_per_tok": 2}
_GRANITE_SHARED = MlpNames("shared_mlp", "input_linear", "input_linear", "output_linear")
_GRANITE_EXPERTS = ExpertNames(
    _GRANITE_SHARED._replace(module="block_sparse_moe"), "router.layer", True, _GRANITE_SHARED, None
)

FAMILIES = {
    "llama": Family({"max_position_embeddings": 2048}, ("attention_bias", "mlp_bias")),
    "mistral": Family(
        {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
    ),
    "mixtral": Family(
        {
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "num_experts": 8,
            "num_experts_per_tok": 2,
        },
        experts=ExpertNames(MlpNames("block_sparse_moe", "w1", "w3", "w2")),
        expert_count_keys=("num_experts", "num_local_experts"),
    ),
    "qwen2": Family(_QWEN | {"num_key_value_heads": 32}),
    "qwen2_moe": Family(
        _QWEN
        | {
            "num_key_value_heads": 16,
            "num_experts": 60,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
            "qkv_bias": True,
        },
        expert_count_keys=("num_experts",),
    ),
    "qwen3": Family(
        _QWEN | {"num_key_value_heads": 32, "head_dim": 128}, ("attention_bias",), head_norms=True
    ),
    "qwen3_moe": Family(
        _QWEN
        | {
            "num_key_value_heads": 4,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
        },
        ("attention_bias",),
        expert_count_keys=("num_local_experts", "num_experts"),
        head_norms=True,
    ),
    "smollm3": Family(
        {
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
            "num_key_value_heads": 4,
        },
        ("attention_bias", "mlp_bias"),
    ),
    "gemma2": Family(
        _GEMMA | dict(zip(_CAPS, (50.0, 30.0), strict=True)) | {"max_position_embeddings": 8192},
        ("attention_bias", *_CAPS),
        gemma=True,
    ),
    "gemma3_text": Family(
        _GEMMA
        | {
            "vocab_size": 262208,
            "max_position_embeddings": 131072,
            "sliding_window_pattern": 6,
            "rope_theta": 1e6,
            "rope_local_base_freq": 1e4,
        },
        ("attention_bias", "final_logit_softcapping"),
        head_norms=True,
        gemma=True,
    ),
    "phi3": Family(
        {
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
        },
        ("partial_rotary_factor",),
        mlp=MlpNames(gate="gate_up_proj", up="gate_up_proj"),
        fused_qkv=True,
    ),
    "granite": Family(_GRANITE, ("attention_bias", "mlp_bias", *_MULTIPLIERS)),
    "granitemoe": Family(_GRANITE_MOE, ("attention_bias", *_MULTIPLIERS), experts=_GRANITE_EXPERTS),
    "granitemoehybrid": Family(
        _GRANITE_MOE
        | {
            "shared_intermediate_size": 1024,
            "mamba_n_heads": 128,
            "mamba_n_groups": 1,
            "mamba_d_state": 256,
            "mamba_d_conv": 4,
            "mamba_expand": 2,
            "mamba_conv_bias": True,
        },
        ("attention_bias", *_MULTIPLIERS),
        mlp=_GRANITE_SHARED,
        experts=_GRANITE_EXPERTS,
    ),
}
