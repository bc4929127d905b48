"""Chooses the backend that runs a model: native, transformers or ONNX Runtime.

It reads only config.json and imports no torch, so that a bad combination of model and settings is
refused before any weights are downloaded.
"""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from octavo.engine.config import EngineConfig
from octavo.errors import NotNativeError, StartupError, untrusted_code
from octavo.models.config import ModelConfig, read_config, reading_config, token_ids
from octavo.models.hf_config.known_keys import integer_defaults, transformers_has
from octavo.models.hf_config.overrides import read_config_json
from octavo.models.layers import rope
from octavo.models.loader.sharding import Shard
from octavo.models.registry import FAMILIES

BITSANDBYTES = "nf4", "fp4", "bnb-int8"
NO_KV_TRANSFER = (
    "prefill_replicas and decode_replicas need a model whose whole cache is in the engine's pools, "
    "and this one keeps a cache of its own"
)
# Endings of the class names in `architectures`.
_CAUSAL = "CausalLM", "LMHeadModel", "ForConditionalGeneration", "Decoder"
_OTHER_TASKS = "Model", "MaskedLM", "Classification", "QuestionAnswering", "PreTraining", "CTC"
# The names that configs give to the context length. The first that is present wins.
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_sequence_length", "max_target_positions", "context_length", "n_ctx"),
    "model_max_length",
)
# What is read of an ONNX export's config.json. The rest is built into its graph.
_ONNX_KEYS = (
    *("model_type", "architectures", "auto_map", "is_encoder_decoder", "eos_token_id"),
    *("hidden_size", "n_embd", "num_attention_heads", "n_head", "num_key_value_heads", "head_dim"),
    *("mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_d_ssm", "mamba_d_conv"),
    *("mamba_expand", "mamba_n_groups", "conv_L_cache", "text_config", *_LENGTH_KEYS),
)
_DEFAULT_CONTEXT_LENGTH = 4096  # of a model that states none


@dataclass(frozen=True)
class BackendPlan:
    """The chosen backend, and what is known of the model before it is loaded."""

    backend: str
    context_length: int
    eos_token_ids: tuple[int, ...]
    quantization: str
    native: ModelConfig | None = None
    remote_code: bool = False
    reason: str | None = None  # why the native backend was not chosen

    @property
    def supports_kv_transfer(self) -> bool:
        """Whether the model's whole cache may be in the engine's pools.

        A transformers model counts as one, since only the generator that loads it can tell.
        """
        return self.backend != "onnx"


def choose_backend(config: EngineConfig) -> BackendPlan:
    """Chooses the backend, and refuses settings that it cannot serve this model with."""
    raw = read_config_json(config.source.folder(), config.hf_overrides)
    with reading_config():
        plan = _choose(config, raw)
    prequantized = plan.native.stored if plan.native else raw.get("quantization_config")
    names_bitsandbytes = config.quantization in BITSANDBYTES and _stored_bitsandbytes(raw)
    is_other_type = plan.quantization != config.quantization and not names_bitsandbytes
    if (config.quantization in ("int8", "w8a8", "int4") and not plan.native and prequantized) or (
        config.quantization not in ("fp8", "none") and is_other_type
    ):
        raise StartupError("the checkpoint is quantised already, or ONNX: leave quantization out")
    if not plan.native and (config.quantization in ("int4", "w8a8") or config.source.is_gguf):
        needs = "a GGUF file" if config.source.is_gguf else f"quantization {config.quantization}"
        raise StartupError(f"{needs} needs the native backend, but {plan.reason}")
    if config.draft_model:
        _check_draft_model(config, plan)
    if plan.native:
        Shard(0, config.tensor_parallel_size).narrow(plan.native)  # raises if it cannot be split
    elif config.tensor_parallel_size > 1 or config.lora_modules or config.max_loras:
        setting = "max_loras" if config.max_loras else "tensor_parallel_size above 1"
        setting = "lora_modules" if config.lora_modules else setting
        raise StartupError(f"{setting} needs the native backend, but {plan.reason}")
    return plan


def _check_draft_model(config: EngineConfig, plan: BackendPlan) -> None:
    if config.tensor_parallel_size > 1:
        raise StartupError("draft_model needs a tensor_parallel_size of 1")
    for role, each in ("model", plan), ("draft model", choose_backend(config.for_draft_model())):
        if not each.native or (each is not plan and each.native.has_recurrent_state):
            reason = each.reason or "it has recurrent layers"
            raise StartupError(f"draft_model cannot be used with this {role}, since {reason}")


def _choose(config: EngineConfig, raw: dict[str, Any]) -> BackendPlan:
    """ONNX if a file is named, else native if the model and settings allow, else transformers."""
    text = raw | (raw.get("text_config") or {})
    eos_ids = token_ids(raw.get("eos_token_id")) + token_ids(text.get("eos_token_id"))
    _require_causal(config, raw)
    file = config.source.onnx_file
    if file or config.backend == "onnx":
        if not file or config.backend not in ("auto", "onnx"):
            raise StartupError("backend onnx and onnx_file go together, as in --onnx-file model_q4")
        if config.quantization in BITSANDBYTES:
            raise StartupError("an ONNX file has its own quantisation: leave quantization out")
        _check_onnx_overrides(config)
        stem = PurePosixPath(file.removesuffix(".onnx")).name
        kind = "none" if stem == "model" else stem.removeprefix("model_")
        return BackendPlan(
            "onnx", _context_length(config, raw), eos_ids, kind, reason="onnx_file is given"
        )

    remote = _runs_remote_code(config, raw)
    quantization = _stored_bitsandbytes(raw) or config.quantization
    try:
        if config.backend == "transformers":
            raise NotNativeError("backend is transformers")
        if remote:
            raise NotNativeError("the model has code of its own")
        if quantization == "bnb-int8":
            raise NotNativeError("bnb-int8 runs on bitsandbytes")
        native = read_config(config.source.folder(), config.hf_overrides, config.max_model_len)
    except NotNativeError as error:
        if config.backend == "native":
            raise StartupError(f"backend is native, but {error}") from None
        context = _context_length(config, raw)
        return BackendPlan("transformers", context, eos_ids, quantization, None, remote, str(error))
    context = config.context_length(native.max_model_len)
    return BackendPlan("native", context, eos_ids, native.weight_type(config.quantization), native)


def _check_onnx_overrides(config: EngineConfig) -> None:
    for key in *config.hf_overrides, *(config.hf_overrides.get("text_config") or ()):
        if key not in _ONNX_KEYS:
            raise StartupError(
                f"hf_overrides cannot change {key} in an ONNX graph: export the model with it"
            )


def _require_causal(config: EngineConfig, raw: dict[str, Any]) -> None:
    """Refuses a model that is no causal language model.

    transformers would give BERT a causal head, and it would answer with noise.
    """
    if "AutoModelForCausalLM" in (raw.get("auto_map") or {}):
        return
    kind, names = raw["model_type"], raw.get("architectures") or []
    other_task = names and all(n.endswith(_OTHER_TASKS) and not n.endswith(_CAUSAL) for n in names)
    if raw.get("is_encoder_decoder"):
        raise StartupError(
            f"model {config.source.model!r} is an encoder-decoder ({kind}), "
            "not a causal language model"
        )
    if other_task and not (kind in FAMILIES and names[0].endswith("Model")):
        raise StartupError(
            f"model {config.source.model!r} is an encoder or a classifier ({names[0]}), not a "
            "causal language model; see --embedding-model and --rerank-model"
        )


def _runs_remote_code(config: EngineConfig, raw: dict[str, Any]) -> bool:
    """Whether the model runs remote code. It is refused if it must and is not trusted to.

    Some repositories only keep a copy of a class that transformers has since taken in. They need no
    trust.
    """
    own = (raw.get("auto_map") or {}).get("AutoModelForCausalLM")
    if not own:
        return False
    if config.source.trust_remote_code and config.backend != "native":
        return True
    name, kind = own.rpartition(".")[2].lower(), raw["model_type"].replace("_", "").replace("-", "")
    if name == f"{kind}forcausallm" and transformers_has(raw["model_type"]):
        return False
    if config.source.trust_remote_code:
        return True
    raise untrusted_code(f"model {config.source.model!r}", own)


def _stored_bitsandbytes(raw: dict[str, Any]) -> str | None:
    """The bitsandbytes format that the checkpoint is stored in, if any."""
    given = raw.get("quantization_config") or {}
    if given.get("load_in_8bit"):
        return "bnb-int8"
    return given.get("bnb_4bit_quant_type", "fp4") if given.get("load_in_4bit") else None


def _context_length(config: EngineConfig, raw: dict[str, Any]) -> int:
    """The context length of a model that transformers or ONNX Runtime runs."""
    text = raw
    if inner := raw.get("text_config"):
        text = {"model_type": f"{raw['model_type']}_text"} | inner
    defaults = integer_defaults(text["model_type"])
    lengths = (place.get(key) or 0 for place in (text, defaults, raw) for key in _LENGTH_KEYS)
    positions = next((int(length) for length in lengths if length > 0), None)
    if positions is None:
        return config.max_model_len or _DEFAULT_CONTEXT_LENGTH
    text = defaults | text | {"max_position_embeddings": positions}
    per_layer = rope.has_rope_per_layer_type(text) or rope.is_per_layer(text.get("rope_parameters"))
    parameters = rope.gather_rope(text, rope.FULL if per_layer else None)
    return config.context_length(rope.max_context(parameters, positions))
