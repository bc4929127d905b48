"""Measures how far octavo's predictions are from those of transformers in float32."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import transformers

from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.startup.build import load_engine
from octavo.models.loader.source import ModelSource
from octavo_kernels.ops import gpu_layout
from octavo_kernels.reference import ReferenceOps
from tests.support.logits import logits_at_each_position

TOKENS, WINDOW = 10_000, 1000  # in all, and in each forward pass
GPU_ACTIVATIONS = "fp8, with FP8 activations"
# The engine's settings for each variant that can be measured.
SETTINGS: dict[str, dict[str, Any]] = {
    "none": {"quantization": "none"},
    "int8": {"quantization": "int8"},
    "w8a8": {"quantization": "w8a8"},
    "int4": {"quantization": "int4"},
    "fp8": {},
    "fp8, with an FP8 cache": {"kv_cache_dtype": "fp8"},
    **{name: {"quantization": name} for name in ("bnb-int8", "nf4", "fp4")},
}


@dataclass(frozen=True)
class Quality:
    """One variant's predictions against those of transformers, averaged over all positions."""

    mean_kl: float
    perplexity_change: float  # as a share of transformers' perplexity
    same_top_token: float
    perplexity: float
    weight_bytes: int


def python_manual() -> str:
    """Returns the prose of the language reference in Python's own help, without code or tables."""
    paragraphs = [p for name in sorted(topics) for p in topics[name].split("\n\n")]
    prose = [p for p in paragraphs if len(p) > 200 and not re.search(r"^[ +|*]", p, re.MULTILINE)]
    return "\n\n".join(dict.fromkeys(" ".join(p.split()) for p in prose))


def _load(model: str, name: str) -> Engine:
    """Loads a variant. A GPU's activations come from the reference ops, on the GPU's buffers."""
    if name.endswith(".gguf"):
        return load_engine(EngineConfig(ModelSource(name)))
    is_gpu = name == GPU_ACTIVATIONS
    config = EngineConfig(ModelSource(model), **SETTINGS["fp8" if is_gpu else name])
    if not is_gpu:
        return load_engine(config)
    ops = ReferenceOps(torch.device("cpu"), gpu_layout(fp8_operands=True))
    with mock.patch("octavo_kernels.create", return_value=ops):
        return load_engine(config)


def measure(
    model: str, text: str, names: Iterable[str] = SETTINGS, tokens: int = TOKENS
) -> dict[str, Quality]:
    """Returns the quality on `text` of each of `SETTINGS`, `GPU_ACTIVATIONS` or GGUF files."""
    folder = ModelSource(model).pinned().weight_files()[0].parent
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    if len(ids) <= tokens:
        raise ValueError(f"the text has {len(ids)} tokens, and more than {tokens} are needed")
    truth: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    engines = {name: _load(model, name) for name in names}
    totals = {name: torch.zeros(4, dtype=torch.float64) for name in engines}
    for start in range(0, tokens, WINDOW):
        window, targets = ids[start : start + WINDOW], ids[start + 1 : start + WINDOW + 1]
        with torch.inference_mode():
            expected = truth(torch.tensor([window])).logits[0].log_softmax(-1)
        for name, engine in engines.items():
            found = logits_at_each_position(engine, window).log_softmax(-1)
            gap = expected - found
            sums = [
                (expected.exp() * gap).sum(),
                gap[range(WINDOW), targets].sum(),
                (expected.argmax(-1) == found.argmax(-1)).sum(),
                -found[range(WINDOW), targets].sum(),
            ]
            totals[name] += torch.tensor(sums)
    means = {name: (total / tokens).tolist() for name, total in totals.items()}
    return {
        name: Quality(
            kl, math.expm1(lost), same, math.exp(loss), engines[name].runtime.weight_bytes
        )
        for name, (kl, lost, same, loss) in means.items()
    }
