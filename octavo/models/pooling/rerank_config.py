"""Reads a reranker's config files, without torch, and tells a model's task from its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from octavo.errors import StartupError, untrusted_code
from octavo.models.config import reading_config
from octavo.models.loader.source import ModelSource, read_json
from octavo.models.pooling.config import TOP_FILES, backbone_folder, context_length_of

_MODULES, _TOP_CONFIG, _CONFIG = TOP_FILES
_CLASSIFIER, _QWEN3 = "ForSequenceClassification", "Qwen3ForCausalLM"
_MAX_YES_NO_LENGTH = 8192  # tokens, as in Qwen3-Reranker's own usage


@dataclass(frozen=True)
class RerankConfig:
    """Describes a reranker: a model that reads a query and a document, and gives one score."""

    task: ClassVar[Literal["rerank"]] = "rerank"

    name: str
    source: ModelSource
    context_length: int
    has_prompt: bool  # whether a pair goes into Qwen3-Reranker's prompt
    is_causal: bool  # whether the score is the logit of "yes" less that of "no", not a classifier's
    sigmoid: bool  # whether scores are probabilities, and not logits

    def folder(self) -> Path:
        return backbone_folder(self.source, "")

    def weight_files(self, progress: bool = False) -> list[Path]:
        return self.source.weight_files(progress)


def read_rerank_config(name: str, source: ModelSource) -> RerankConfig:
    """Pins the model's source and reads its config. `name` is the name that it is served under."""
    source = source.pinned(TOP_FILES)
    folder = backbone_folder(source, "")
    model, top = read_json(folder / _CONFIG), read_json(folder / _TOP_CONFIG, optional=True)
    with reading_config():
        kind, labels = _architecture(model), len(model.get("id2label") or "01")
        if kind != _QWEN3 and not (kind.endswith(_CLASSIFIER) and labels == 1):
            raise StartupError(
                f"rerank model {name!r} is a {kind or model['model_type']}, and neither a "
                "cross-encoder with one label nor a Qwen3-Reranker"
            )
        code = (model.get("auto_map") or {}).get(f"AutoModel{_CLASSIFIER}")
        if code and not source.trust_remote_code:
            raise untrusted_code(f"rerank model {name!r}", code)
        own = read_json(folder / "sentence_bert_config.json", optional=True)
        length, has_prompt = context_length_of(own, model, folder), model["model_type"] == "qwen3"
        length = min(length, _MAX_YES_NO_LENGTH) if has_prompt else length
        sigmoid = _has_sigmoid(name, model, top)
        return RerankConfig(name, source, length, has_prompt, kind == _QWEN3, sigmoid)


def detect_task(source: ModelSource) -> Literal["generate", "embed", "rerank"]:
    """Tells from a model's small files what it is for.

    Only its name tells a Qwen3-Reranker with no sentence-transformers files from a chat model.
    """
    if source.is_gguf or source.onnx_file:
        return "generate"
    folder = source.fetch(TOP_FILES)
    model, top = (read_json(folder / name, optional=True) for name in (_CONFIG, _TOP_CONFIG))
    with reading_config():
        kind, is_named_so = _architecture(model), "rerank" in Path(source.model).name.lower()
    if top.get("model_type") == "CrossEncoder" or kind.endswith(_CLASSIFIER):
        return "rerank"
    if kind == _QWEN3 and is_named_so:
        return "rerank"
    return "embed" if (folder / _MODULES).is_file() else "generate"


def _architecture(model: dict[str, Any]) -> str:
    return str((model.get("architectures") or [""])[0])


def _has_sigmoid(name: str, model: dict[str, Any], top: dict[str, Any]) -> bool:
    """Reads the activation from any place where sentence-transformers has kept it."""
    given = top.get("activation_fn") or model.get("sentence_transformers", {}).get("activation_fn")
    given = given or model.get("sbert_ce_default_activation_function") or "Sigmoid"
    if (kind := given.rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise StartupError(
            f"rerank model {name!r} has the activation {given}, which is unsupported"
        )
    return bool(kind == "Sigmoid")
