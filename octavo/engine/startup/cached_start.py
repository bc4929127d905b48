"""What a generator keeps in the node's cache: quantised weights, their hash, and compiled kernels.

This needs xxhash, which the GPU tests run without. So the engine imports it only when it is used.
"""

import contextlib
import os
import re

import torch

import octavo
from octavo import fingerprint
from octavo.engine.config import EngineConfig
from octavo.models.loader.weight_cache import WeightCache
from octavo.node_cache import NodeCache, identity_of, write_whole

_MIN_WEIGHTS = 50_000_000  # a smaller model is quantised in a fraction of a second
_KERNEL_BYTES, _HASH_BYTES = 1 << 30, 32
_HASH = re.compile(f"[0-9a-f]{{{_HASH_BYTES}}}")


def open_weight_cache(config: EngineConfig, kernels: str, weights: int) -> WeightCache | None:
    """Returns the cache of a checkpoint with so many weights, unless it is not worth having."""
    if weights < _MIN_WEIGHTS:
        return None
    made_by = octavo.__version__, torch.__version__, kernels, config.quantization
    key = identity_of(config.source.weight_files()), made_by, config.tensor_parallel_size
    folder = NodeCache(config.node_cache_gib).entry("weights", key, weights * 9 // 8)
    return WeightCache(folder) if folder else None


def hash_of_weights(config: EngineConfig) -> str:
    """Returns the hash of the checkpoint's content. Only a node's first start reads it for that."""
    files = config.source.weight_files()
    folder = NodeCache(config.node_cache_gib).entry("hash", identity_of(files), _HASH_BYTES)
    if not folder:
        return fingerprint.of_files(files)
    with contextlib.suppress(OSError, ValueError):
        if _HASH.fullmatch(known := (folder / "hash").read_text()):
            return known
    computed = fingerprint.of_files(files)
    with contextlib.suppress(OSError):
        write_whole(folder / "hash", computed.encode())
    return computed


def keep_compiled_kernels(config: EngineConfig) -> None:
    """Has Triton compile into the node's cache, unless the user has given it another folder."""
    if config.device == "cuda" and "TRITON_CACHE_DIR" not in os.environ:
        key = octavo.__version__, torch.__version__
        if folder := NodeCache(config.node_cache_gib).entry("kernels", key, _KERNEL_BYTES):
            os.environ["TRITON_CACHE_DIR"] = str(folder)
