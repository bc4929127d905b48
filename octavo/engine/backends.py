"""Which back end runs a model, decided from its config.json alone and without torch."""

from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from octavo.engine.config import EngineConfig
from octavo.errors import NotNativeError, StartupError
from octavo.models.config import ModelConfig, read_config, reading_config, token_ids
from octavo.models.families import FAMILIES
from octavo.models.shards import Shard
from octavo.models.source import read_json

BITSANDBYTES = "nf4", "fp4", "bnb-int8"
NO_HANDOVER = (
    "prefill_replicas and decode_replicas need a model whose whole cache is KV blocks, "
    "and this one keeps other state"
)
_CAUSAL = "CausalLM", "LMHeadModel", "ForConditionalGeneration", "Decoder"
_OTHER_TASKS = "Model", "MaskedLM", "Classification", "QuestionAnswering", "PreTraining", "CTC"
_LENGTH_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    *("max_sequence_length", "max_target_positions", "context_length", "n_ctx"),
)
_UNSTATED_LENGTH = 4096


@dataclass(frozen=True)
class Plan:
    backend: str
    context_length: int
    eos_token_ids: tuple[int, ...]
    quantization: str
    native: ModelConfig | None = None
    remote_code: bool = False
    reason: str | None = None  # that the native back end was passed over

    @property
    def may_hand_over(self) -> bool:
        """Of a transformers model, only a generator can tell."""
        return self.backend != "onnx" and not (self.native and self.native.mamba)


def choose(config: EngineConfig) -> Plan:
    raw = read_json(config.source.folder() / "config.json") | dict(config.hf_overrides)
    with reading_config():
        plan = _choose(config, raw)
    if plan.native and plan.native.mamba and config.tensor_parallel_size > 1:
        raise StartupError("tensor_parallel_size must be 1 for a model with Mamba layers")
    if config.quantization == "int8" and (plan.backend == "onnx" or _is_stored(plan, raw)):
        raise StartupError("the checkpoint is quantised already, or ONNX: leave quantization out")
    if config.draft_model:
        _check_draft_model(config, plan)
    if plan.native:
        Shard(0, config.tensor_parallel_size).narrow(plan.native)
    elif config.tensor_parallel_size > 1 or config.lora_modules:
        setting = "lora_modules" if config.lora_modules else "tensor_parallel_size above 1"
        raise StartupError(f"{setting} needs the native back end, but {plan.reason}")
    return plan


def _is_stored(plan: Plan, raw: dict[str, Any]) -> bool:
    return bool(plan.native.stored if plan.native else raw.get("quantization_config"))


def _check_draft_model(config: EngineConfig, plan: Plan) -> None:
    if config.tensor_parallel_size > 1:
        raise StartupError("draft_model needs a tensor_parallel_size of 1")
    for role, each in ("model", plan), ("draft model", choose(config.of_draft_model())):
        if not each.native or each.native.mamba:
            reason = each.reason or "it has Mamba layers"
            raise StartupError(f"draft_model cannot be used with this {role}, since {reason}")


def _choose(config: EngineConfig, raw: dict[str, Any]) -> Plan:
    text = raw | (raw.get("text_config") or {})
    ends = token_ids(raw.get("eos_token_id")) + token_ids(text.get("eos_token_id"))
    _require_causal(config, raw)
    if (file := config.source.onnx_file) or config.backend == "onnx":
        if not file or config.backend not in ("auto", "onnx"):
            raise StartupError("backend onnx and onnx_file go together, as in --onnx-file model_q4")
        if config.quantization in BITSANDBYTES:
            raise StartupError("an ONNX file has its own quantisation: leave quantization out")
        stem = PurePosixPath(file.removesuffix(".onnx")).name
        kind = "none" if stem == "model" else stem.removeprefix("model_")
        return Plan("onnx", _context(config, text), ends, kind, reason="onnx_file is given")

    remote = _runs_own_code(config, raw)
    quantization = _stored_bitsandbytes(raw) or config.quantization
    try:
        if config.backend == "transformers":
            raise NotNativeError("backend is transformers")
        if remote:
            raise NotNativeError("the model has code of its own")
        if quantization in BITSANDBYTES:
            raise NotNativeError(f"{quantization} runs on bitsandbytes")
        native = read_config(config.source.folder(), config.hf_overrides, config.max_model_len)
    except NotNativeError as error:
        if config.backend == "native":
            raise StartupError(f"backend is native, but {error}") from None
        context = _context(config, text)
        return Plan("transformers", context, ends, quantization, None, remote, str(error))
    return Plan("native", config.context_length(native.reach), ends, quantization, native)


def _require_causal(config: EngineConfig, raw: dict[str, Any]) -> None:
    """transformers would give BERT a causal head, and it would answer with noise."""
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
            "causal language model; a sentence-transformers model goes under --embedding-model"
        )


def _runs_own_code(config: EngineConfig, raw: dict[str, Any]) -> bool:
    """Some repositories only keep a copy of a class that transformers has since taken in."""
    own = (raw.get("auto_map") or {}).get("AutoModelForCausalLM")
    if not own:
        return False
    if config.source.trust_remote_code and config.backend != "native":
        return True
    name, kind = own.rpartition(".")[2].lower(), raw["model_type"].replace("_", "").replace("-", "")
    if name == f"{kind}forcausallm" and _transformers_has(raw["model_type"]):
        return False
    if config.source.trust_remote_code:
        return True
    raise StartupError(
        f"model {config.source.model!r} runs code of its own ({own}): "
        "read it, and if you trust it, give --trust-remote-code"
    )


def _transformers_has(kind: str) -> bool:
    if kind in FAMILIES:
        return True
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    return kind in CONFIG_MAPPING_NAMES


def _stored_bitsandbytes(raw: dict[str, Any]) -> str | None:
    given = raw.get("quantization_config") or {}
    if given.get("load_in_8bit"):
        return "bnb-int8"
    return given.get("bnb_4bit_quant_type", "fp4") if given.get("load_in_4bit") else None


def _context(config: EngineConfig, text: dict[str, Any]) -> int:
    reach = next((int(text[key]) for key in _LENGTH_KEYS if (text.get(key) or 0) > 0), None)
    # Gemma 3's text_config leaves out whatever has its default.
    if reach is None and (family := FAMILIES.get(text["model_type"])):
        reach = family.defaults["max_position_embeddings"]
    if reach is None:
        return config.max_model_len or _UNSTATED_LENGTH
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    key, kind = "original_max_position_embeddings", rope.get("rope_type", rope.get("type"))
    trained = text.get(key) or rope.get(key) or reach
    if kind in ("longrope", "su"):  # beyond that, its frequencies follow the batch's longest
        reach = trained
    elif kind == "yarn":
        reach = max(reach, int(trained * (rope.get("factor") or 1)))
    return config.context_length(reach)
