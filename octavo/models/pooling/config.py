"""Reads a sentence-transformers model's config files, without torch.

A feature that octavo lacks is refused by name. Both layouts are read: the library's since version
2, and the one that it writes since version 6.
"""

import glob
import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal

from octavo.errors import StartupError, as_startup_error, one_line, untrusted_code
from octavo.models.loader.source import SINGLE, TOKENIZER_FILES, ModelSource, read_json

_MODULES, _TOP_CONFIG = "modules.json", "config_sentence_transformers.json"
TOP_FILES = [_MODULES, _TOP_CONFIG, "config.json"]
# The Transformer module's own config, and a PEFT adapter's.
_ST_CONFIG, _ADAPTER = "sentence_*_config.json", "adapter_config.json"
_BACKBONE_FILES = ["config.json", _ST_CONFIG, _ADAPTER, *TOKENIZER_FILES, "vocab.txt", "*.model"]
# Each pooling mode by its flag in the old layout, in the order in which that concatenates them.
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
# The classes that the first module, the second and each later one may have.
_MODULE_ORDER = ["Transformer"], ["Pooling"], ["Dense", "Normalize", "Dropout"]
_ACTIVATIONS = "Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish"
# The values that these keys of the Transformer module's config have in a plain text model.
_PLAIN_TEXT = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
# Its other keys that may be set.
# The last three bear only on the library's speed, or on its encode_query and encode_document.
_KNOWN_KEYS = "max_seq_length", "do_lower_case", "unpad_inputs", "query_length", "document_length"
# The model types whose position ids start at 2, so that two positions are unusable.
_POSITIONS_FROM_TWO = "roberta", "camembert", "mpnet", "longformer", "data2vec-text"
_DEFAULT_LENGTH = 4096  # of a model that states no limit
_NO_LIMIT = 1e9  # and above; transformers writes 1e30
WITH_ENCODER = "t5", "mt5", "umt5"  # the encoder-decoders whose first half loads alone


@dataclass(frozen=True)
class Dense:
    """A module of the head: a linear layer and an activation, whose weights are under `path`."""

    path: str
    inputs: int
    outputs: int
    bias: bool
    activation: str  # a class of torch.nn
    residual: bool


@dataclass(frozen=True)
class Normalize:
    """A module of the head that scales each vector to unit length."""


@dataclass(frozen=True)
class EmbeddingConfig:
    """Describes an embedding model: a transformer, a pooling, and a head of further modules."""

    task: ClassVar[Literal["embed"]] = "embed"

    name: str
    source: ModelSource
    path: str  # of the transformer, within the model's folder
    context_length: int
    lower_case: bool
    prompt: str  # goes before every text
    pools_prompt: bool  # whether the prompt's tokens count in the pooling
    poolings: tuple[str, ...]  # the pooling modes, whose vectors are concatenated
    head: tuple[Dense | Normalize, ...]
    dimensions: int

    def folder(self) -> Path:
        """Returns the folder with the transformer's config and tokenizer."""
        return backbone_folder(self.source, self.path)

    def weight_files(self, progress: bool = False) -> dict[str, list[Path]]:
        """Downloads and checks the weights. Returns the files by the path of their module."""
        from safetensors import SafetensorError, safe_open

        paths = [self.path, *(step.path for step in self.head if isinstance(step, Dense))]
        found = {path: self._weights(path, progress) for path in paths}
        for file in (f for files in found.values() for f in files if f.suffix == ".safetensors"):
            with as_startup_error(f"cannot read {file}", SafetensorError, OSError):
                safe_open(file, "numpy")
        return found

    def _weights(self, path: str, progress: bool) -> list[Path]:
        if not path:
            return self.source.weight_files(progress)
        for name in (SINGLE, "pytorch_model.bin"):
            if (file := self.source.fetch(_within(path, name), progress) / path / name).is_file():
                return [file]
        raise StartupError(f"embedding model {self.name!r} lacks its weights file {path}/{SINGLE}")


class _UnsupportedError(Exception):
    """Names the part of a model that octavo lacks."""


def read_embedding_config(name: str, source: ModelSource) -> EmbeddingConfig:
    """Pins the model's source and reads its config. `name` is the name that it is served under."""
    source = source.pinned(TOP_FILES)
    folder = source.fetch(TOP_FILES)
    if not (folder / _MODULES).is_file():
        raise StartupError(
            f"embedding model {name!r} has no {_MODULES}, so it is no sentence-transformers "
            "model; a chat model goes under --model"
        )
    try:
        return _read(name, source, folder)
    except _UnsupportedError as error:
        raise StartupError(f"embedding model {name!r} has {error}, which is unsupported") from None
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        reason = f"{type(error).__name__}: {one_line(error)}"
        raise StartupError(f"embedding model {name!r} has a malformed config ({reason})") from error


def _read(name: str, source: ModelSource, folder: Path) -> EmbeddingConfig:
    top = read_json(folder / _TOP_CONFIG, optional=True)
    _require(top, model_type="SentenceTransformer")
    modules = _read_modules(folder / _MODULES)
    (_, path), (_, pooling_path), *rest = modules
    source.fetch([file for _, place in modules[1:] for file in _within(place, "config.json")])
    backbone = backbone_folder(source, path)
    model, own = read_json(backbone / "config.json"), _read_transformer_config(backbone)
    if model.get("is_encoder_decoder") and model["model_type"] not in WITH_ENCODER:
        raise _UnsupportedError(f"an encoder-decoder of type {model['model_type']!r}")
    if (code := (model.get("auto_map") or {}).get("AutoModel")) and not source.trust_remote_code:
        raise untrusted_code(f"embedding model {name!r}", code)

    pooling = read_json(folder / pooling_path / "config.json")
    poolings = _pooling_modes(pooling)
    width = int(pooling.get("word_embedding_dimension") or pooling["embedding_dimension"])
    head = tuple(_read_head_module(kind, folder, place) for kind, place in rest)
    widths = [width * len(poolings), *(step.outputs for step in head if isinstance(step, Dense))]
    default = top.get("default_prompt_name")
    return EmbeddingConfig(
        name=name,
        source=source,
        path=path,
        context_length=context_length_of(own, model, backbone),
        lower_case=bool(own.get("do_lower_case")),
        prompt=str(top["prompts"][default] or "") if default else "",
        pools_prompt=bool(pooling.get("include_prompt", True)),
        poolings=poolings,
        head=head,
        dimensions=min(int(top.get("truncate_dim") or widths[-1]), widths[-1]),
    )


def _read_modules(file: Path) -> list[tuple[str, str]]:
    """Returns the class name and the path of each module in modules.json."""
    modules: list[tuple[str, str]] = []
    for entry in json.loads(file.read_bytes()):
        package, _, kind = entry["type"].rpartition(".")
        place = PurePosixPath(entry["path"])
        allowed = _MODULE_ORDER[min(len(modules), 2)]
        if package.split(".")[0] != "sentence_transformers" or kind not in allowed:
            raise _UnsupportedError(f"{entry['type']} as module {len(modules)}")
        if place.is_absolute() or ".." in place.parts:
            raise _UnsupportedError(f"a module outside its folder, at {place}")
        if kind != "Dropout":  # which acts only in training
            modules.append((kind, "/".join(place.parts)))
    if len(modules) < 2:
        raise _UnsupportedError("no Pooling module")
    return modules


def _read_transformer_config(backbone: Path) -> dict[str, Any]:
    """Reads the Transformer module's own config, and refuses any but a plain text model's."""
    if (backbone / _ADAPTER).is_file():
        raise _UnsupportedError(f"an unmerged adapter ({_ADAPTER})")
    files = [backbone / "sentence_bert_config.json", *sorted(backbone.glob(_ST_CONFIG))]
    own: dict[str, Any] = next(filter(None, (read_json(f, optional=True) for f in files)), {})
    for key, value in own.items():
        is_set = value.keys() - {"trust_remote_code"} if isinstance(value, dict) else value
        if is_set and key not in _KNOWN_KEYS:
            _require(own, **{key: _PLAIN_TEXT.get(key)})
    return own


def _pooling_modes(raw: dict[str, Any]) -> tuple[str, ...]:
    """Returns the modes in the Pooling module's config, in either layout."""
    switched = [mode for key, mode in _POOLINGS.items() if raw.get(f"pooling_mode_{key}")]
    given = raw.get("pooling_mode") or switched or "mean"
    modes = (given,) if isinstance(given, str) else tuple(given)
    if not set(modes) <= set(_POOLINGS.values()):
        raise _UnsupportedError(f"pooling_mode = {given!r}")
    return modes


def _read_head_module(kind: str, folder: Path, path: str) -> Dense | Normalize:
    raw = read_json(folder / path / "config.json", optional=kind != "Dense")
    _require(raw, module_input_name="sentence_embedding", module_output_name="sentence_embedding")
    if kind == "Normalize":
        return Normalize()
    function = raw.get("activation_function", "torch.nn.Tanh")
    if not function.startswith("torch.nn.") or function.split(".")[-1] not in _ACTIVATIONS:
        raise _UnsupportedError(f"activation_function = {function!r}")
    sizes = int(raw["in_features"]), int(raw["out_features"])
    bias, residual = bool(raw.get("bias", True)), bool(raw.get("use_residual"))
    return Dense(path, *sizes, bias, function.split(".")[-1], residual)


def context_length_of(own: dict[str, Any], model: dict[str, Any], backbone: Path) -> int:
    """Returns the smaller of the stated limit and the number of position embeddings."""
    positions = model.get("max_position_embeddings") or 0
    if any(kind in model["model_type"] for kind in _POSITIONS_FROM_TWO):
        positions -= 2
    tokenizer = read_json(backbone / "tokenizer_config.json", optional=True)
    stated = own.get("max_seq_length") or tokenizer.get("model_max_length") or 0
    return min((int(n) for n in (stated, positions) if 0 < n < _NO_LIMIT), default=_DEFAULT_LENGTH)


def _require(raw: dict[str, Any], **expected: object) -> None:
    """Refuses a config in which any of these keys is set to another value than the expected one."""
    for key, value in expected.items():
        if raw.get(key) not in (None, value):
            raise _UnsupportedError(f"{key} = {raw[key]!r}")


def backbone_folder(source: ModelSource, path: str) -> Path:
    """Downloads the transformer's small files, and returns their folder."""
    return source.fetch(_within(path, *_BACKBONE_FILES, *source.code_patterns)) / path


def _within(path: str, *patterns: str) -> list[str]:
    """Returns the patterns of files in the subfolder `path`."""
    return [f"{glob.escape(path)}/{pattern}" if path else pattern for pattern in patterns]
