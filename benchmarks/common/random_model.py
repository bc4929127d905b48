"""Saves a model with random weights, for a benchmark of any server to load.

python -m benchmarks.common.random_model Llama-3.2-1B DIR

It has the default model's tokenizer.
"""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common.arguments import make_parser
from octavo.models.loader.source import DEFAULT_MODEL

_KEYS = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"
_HEADS = "num_attention_heads", "num_key_value_heads"
SHAPES: dict[str, dict[str, Any]] = {
    name: dict(zip(_KEYS + _HEADS, sizes, strict=True))
    | {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 4096}
    for name, sizes in {
        "SmolLM2-135M": (49152, 576, 1536, 30, 9, 3),
        "Llama-3.2-1B": (128256, 2048, 8192, 16, 32, 8),
    }.items()
}
SHAPES["Qwen3.5-0.8B"] = {
    **dict(zip(_KEYS + _HEADS, (248320, 1024, 3584, 24, 8, 2), strict=True)),
    "model_type": "qwen3_5_text",
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
    "max_position_embeddings": 4096,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    },
}

# One narrow layer, for measurements in which the model should cost next to nothing.
TINY_SHAPE: dict[str, Any] = {
    "model_type": "llama",
    "vocab_size": 49152,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
}


def save(folder: str, shape: dict[str, Any]) -> None:
    """Saves a random model of that shape, with a tokenizer that has text for every id.

    A server may send no chunk for a token that has no text.
    """
    transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    described = json.loads((file := Path(folder, "tokenizer.json")).read_bytes())
    words = described["model"]["vocab"]
    words |= {f"Ġw{n}": n for n in range(len(words), shape["vocab_size"])}
    file.write_text(json.dumps(described))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**shape)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    save(arguments.folder, SHAPES[arguments.shape])
