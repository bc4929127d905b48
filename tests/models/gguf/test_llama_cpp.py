"""GGUF files against llama.cpp itself: its converter, and the token ids that it records.

These run where LLAMA_CPP names a checkout of llama.cpp whose converter can run.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from octavo.models.gguf.header import read_header
from octavo.models.gguf.tokenizer import tokenizer_files
from tests.models.quantization.test_formats import IDS, logits
from tests.support.engines import load, relative_error, save_tiny
from tests.support.families import DELTA, GRANITE, SPARSE
from tests.support.logits import logits_at_each_position

CHECKOUT = Path(os.environ.get("LLAMA_CPP", ""))
pytestmark = pytest.mark.skipif(not CHECKOUT.name, reason="needs LLAMA_CPP")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 49152}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 11}
LINEAR = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
MODELS = {
    "llama": {"rope_parameters": LLAMA3},
    "mistral": {"sliding_window": None},
    "granite": GRANITE,
    "olmo2": {},
    "smollm3": {"num_hidden_layers": 4},
    "phi3": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "qwen3_moe": SPARSE | {"num_experts": 4, "norm_topk_prob": True},
    "qwen3_5_text": DELTA | LINEAR | {"head_dim": 32, "linear_num_value_heads": 6},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"num_hidden_layers": 6},
}
# The converter wants some families' own kind of tokenizer. This has it take any as byte-level BPE.
CONVERT = """import runpy, sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
from conversion import base, gemma, phi
base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
for model in gemma.Gemma2Model, phi.Phi3MiniModel:
    model.set_vocab = model._set_vocab_gpt2
sys.argv = [sys.argv[1] + "/convert_hf_to_gguf.py", *sys.argv[2:]]
runpy.run_path(sys.argv[0], run_name="__main__")"""


@pytest.mark.parametrize("family", MODELS)
def test_a_converted_model_has_the_logits_of_its_original(smol, tmp_path, monkeypatch, family):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model, file = save_tiny(tmp_path, family, **SIZES | MODELS[family]), tmp_path / "model.gguf"
    for each in smol.glob("tokenizer*"):
        shutil.copy(each, tmp_path)
    options = [tmp_path, "--outtype", "f32", "--outfile", file]
    options += ["--no-mtp"] * (family == "qwen3_5_text")
    subprocess.run([sys.executable, "-c", CONVERT, CHECKOUT, *options], check=True)
    engine = load(file, quantization="none", dtype="float32")
    assert relative_error(logits_at_each_position(engine, IDS), logits(model)) < 1e-3


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "phi-3",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "gpt-2",
        "mpt",
        "starcoder",
        "command-r",
    ],
)
def test_token_ids_are_those_that_llama_cpp_records(name):
    file = CHECKOUT / f"models/ggml-vocab-{name}.gguf"
    ours = Tokenizer.from_str(tokenizer_files(read_header([file]).metadata)["tokenizer.json"])
    texts = Path(f"{file}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [
        list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()
    ]
    assert len(texts) > 30
    assert [ours.encode(text, add_special_tokens=False).ids for text in texts] == expected
