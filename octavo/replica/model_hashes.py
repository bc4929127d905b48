"""What decides a generator's logits: its weights, its adapters, and all else about its engine."""

import importlib.metadata
import platform
import sys
from typing import NamedTuple

import torch

import octavo
from octavo import fingerprint
from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.startup.backend_selection import BITSANDBYTES, choose_backend
from octavo.engine.types import RuntimeInfo
from octavo.models.hf_config.overrides import read_config_json
from octavo.models.lora.config import adapter_hash


class ModelHashes(NamedTuple):
    """The hashes that a generator's fingerprints are made of."""

    setup: str  # the model's config, the kernels and the libraries' versions
    weights: str
    adapters: dict[str, str]  # by name

    def fingerprint(self, adapter: str | None = None) -> str:
        """Returns a hash of all that decides the logits of a request for this adapter."""
        return fingerprint.digest(self.setup, self.weights, adapter and self.adapters.get(adapter))


def hash_model(config: EngineConfig, engine: Engine, weights: str | None = None) -> ModelHashes:
    """Hashes a new engine. `weights` is the hash of its files, if the caller has that already."""
    runtime = engine.runtime
    chosen = runtime.kernels, runtime.quantization, runtime.dtype, runtime.kv_cache_dtype
    card = torch.cuda.get_device_name() if runtime.device == "cuda" else platform.machine()
    triton = importlib.metadata.version("triton") if engine.runner.ops.compiles_at_runtime else None
    versions = octavo.__version__, torch.__version__, triton
    model = choose_backend(config).native or _describe_fallback(config, runtime)
    lora_ranks = engine.weights and engine.weights.adapters.ranks
    return ModelHashes(
        fingerprint.digest(model, chosen, runtime.ranks, card, versions, lora_ranks),
        weights or fingerprint.of_files(config.source.weight_files()),
        {name: adapter_hash(name, source) for name, source in config.lora_modules.items()},
    )


def _describe_fallback(config: EngineConfig, runtime: RuntimeInfo) -> object:
    """What decides a transformers or ONNX model's logits, in the place of a `ModelConfig`."""
    folder = config.source.folder()
    code = sorted(folder.glob("*.py")) if config.source.trust_remote_code else []
    libraries = ["onnxruntime" if runtime.backend == "onnx" else runtime.backend]
    if runtime.quantization in BITSANDBYTES:
        libraries.append("bitsandbytes")
    versions = [sys.modules[name].__version__ for name in libraries]
    raw = read_config_json(folder, config.hf_overrides)
    return raw, [file.read_bytes() for file in code], versions, runtime.cache
