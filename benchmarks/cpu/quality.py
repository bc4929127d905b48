"""How far octavo's predictions are from those of transformers in float32.

python -m benchmarks.cpu.quality [--model MODEL] [--text FILE]
"""

import argparse
import math
import re
from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.sequence import Sequence
from octavo.engine.startup.build import load_engine
from octavo.engine.step import Chunk
from octavo.engine.types import Request
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource

TOKENS, WINDOW = 10_000, 1000
SETTINGS: dict[str, dict[str, Any]] = {
    "none": {"quantization": "none"},
    "int8": {"quantization": "int8"},
    "fp8": {},
    "fp8, with an FP8 cache": {"kv_cache_dtype": "fp8"},
    **{name: {"quantization": name} for name in ("bnb-int8", "nf4", "fp4")},
}


@dataclass(frozen=True)
class Quality:
    mean_kl: float
    perplexity_change: float  # as a share of transformers' perplexity
    same_top_token: float
    perplexity: float


def python_manual() -> str:
    """The prose of the language reference that ships with Python, without its code and tables."""
    paragraphs = [p for name in sorted(topics) for p in topics[name].split("\n\n")]
    prose = [p for p in paragraphs if len(p) > 200 and not re.search(r"^[ +|*]", p, re.MULTILINE)]
    return "\n\n".join(dict.fromkeys(" ".join(p.split()) for p in prose))


def logits_at_each_position(engine: Engine, ids: list[int]) -> Tensor:
    """For an idle engine with an empty prefix cache, whose first blocks this overwrites."""
    limits = engine.scheduler.limits
    whole = Sequence(Request("text", ids, SamplingParams(max_tokens=1)))
    whole.blocks = array("i", range(math.ceil(len(ids) / limits.block_size)))
    parts = []
    for start in range(0, len(ids), limits.max_sequences):
        positions, whole.computed = range(start, min(start + limits.max_sequences, len(ids))), start
        engine.runner.forward([Chunk(whole, len(positions), False, positions)])
        parts.append(engine.runner.logits.live.to("cpu", copy=True))
    return torch.cat(parts)


def measure(
    model: str, text: str, names: Iterable[str] = SETTINGS, tokens: int = TOKENS
) -> dict[str, Quality]:
    """By the name in SETTINGS."""
    folder = ModelSource(model).pinned().weight_files()[0].parent
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids
    if len(ids) <= tokens:
        raise ValueError(f"the text has {len(ids)} tokens, and more than {tokens} are needed")
    truth: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    engines = {
        name: load_engine(EngineConfig(ModelSource(model), **SETTINGS[name])) for name in names
    }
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
        name: Quality(kl, math.expm1(lost), same, math.exp(loss))
        for name, (kl, lost, same, loss) in means.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else python_manual()
    results = measure(arguments.model, text)
    print("| quantization | mean KL | perplexity | same top token |\n|---|--:|--:|--:|")
    for name, q in results.items():
        print(f"| {name} | {q.mean_kl:.2g} | {q.perplexity_change:+.2%} | {q.same_top_token:.1%} |")


if __name__ == "__main__":
    main()
