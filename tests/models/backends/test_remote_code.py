"""Packages that bring code of their own."""

import json
import subprocess
import sys

import pytest
import torch

from octavo.errors import StartupError
from tests.support import remote_moe
from tests.support.backends import assert_matches, engine_of, neighbours
from tests.support.engines import ROOT, edit_config, save_tiny
from tests.support.live_server import QUESTION, fetch
from tests.support.server import serving

SUBCLASS = """
import torch, transformers

class Halved(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("divisor", torch.full([config.vocab_size], 2.0), persistent=False)

    def forward(self, *arguments, **options):
        output = super().forward(*arguments, **options)
        output.logits = output.logits / self.divisor
        return output
"""
TOKENIZER = """
import tokenizers, transformers

class Quiet(transformers.TokenizersBackend):
    @classmethod
    def from_pretrained(cls, *arguments, **options):
        made = super().from_pretrained(*arguments, **options)
        made.backend_tokenizer.normalizer = tokenizers.normalizers.Lowercase()
        return made
"""


@pytest.fixture(autouse=True)
def modules(tmp_path, monkeypatch):
    """Where transformers copies the code that it runs."""
    place = str(tmp_path / "modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", place)
    monkeypatch.setenv("HF_MODULES_CACHE", place)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


def test_no_code_runs_without_the_flag_and_the_error_names_it(tmp_path):
    remote_moe.save(tmp_path)
    (tmp_path / "modeling_tinker.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(StartupError, match="give --trust-remote-code"):
        engine_of(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_model_with_its_own_runtime_keeps_its_weights_and_runs_batched(tmp_path):
    model = remote_moe.save(tmp_path)
    engine = engine_of(tmp_path, trust=True, quantization="fp8")
    runtime = engine.runtime
    assert (runtime.quantization, runtime.cache, runtime.batched) == ("own", "own", True)
    assert_matches(model, engine, *neighbours(1, 70, 18), tolerance=1e-5)
    with pytest.raises(StartupError, match="own FP8 runtime: leave quantization out"):
        engine_of(tmp_path, trust=True, quantization="nf4")


def test_an_own_runtimes_report_is_in_health_and_the_answer_is_the_models_own(tmp_path, tokenizer):
    model = remote_moe.save(tmp_path, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path)
    with serving(tmp_path, trust_remote_code=True) as rig:
        runtime = fetch(f"{rig.url}/health")[1]["runtime"]
        body = {"messages": QUESTION, "temperature": 0, "max_new_tokens": 6}
        answer, ids = fetch(f"{rig.url}/chat", body)[1], list(rig.stages.admitted[0].prompt)
    assert runtime["backend"] == "transformers"
    assert runtime["report"] == {
        "calls": ["set_coding_enabled(True)", "enable_fast_fp8_serving()"],
        "experts": 8,
        "format": "torch.float8_e4m3fn",
    }
    for _ in range(6):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    assert answer["content"] == tokenizer.decode(ids[-6:])


def test_own_code_on_a_native_family_keeps_its_buffers_and_gets_paged_attention(tmp_path):
    model = save_tiny(tmp_path)
    model.lm_head.weight.data /= 2
    (tmp_path / "halved.py").write_text(SUBCLASS)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "halved.Halved"})
    with pytest.raises(StartupError, match="--trust-remote-code"):
        engine_of(tmp_path)
    engine = engine_of(tmp_path, trust=True)
    assert (engine.runtime.backend, engine.runtime.cache) == ("transformers", "paged")
    assert_matches(model, engine, *neighbours(20))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("import shutil", "import no_such_package", "cannot load .*no_such_package"),
        ("for expert in experts:", "for expert in 1 / 0:", "own FP8 runtime failed: division"),
        ("if self.coding:", "if self.absent:", "first tokens: AttributeError: .*absent"),
    ],
)
def test_code_that_fails_gets_one_line(tmp_path, before, after, message):
    remote_moe.save(tmp_path)
    code = tmp_path / "modeling_tinker.py"
    code.write_text(code.read_text().replace(before, after))
    with pytest.raises(StartupError, match=message) as caught:
        engine_of(tmp_path, trust=True)
    assert "\n" not in str(caught.value)


def test_a_tokenizer_of_its_own_needs_the_flag_and_no_torch(tmp_path, tokenizer):
    remote_moe.save(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "quiet.py").write_text(TOKENIZER)
    own = {"tokenizer_class": "Quiet", "auto_map": {"AutoTokenizer": [None, "quiet.Quiet"]}}
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    script = f"""
from pathlib import Path
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.models.loader.tokenizer import keep_torch_out
keep_torch_out()
for trust in False, True:
    try:
        print(load_tokenizer(Path({str(tmp_path)!r}), trust).encode("BANANA"))
    except Exception as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    refused, ids = printed.splitlines()
    assert "--trust-remote-code" in refused and ids == str(tokenizer.encode("banana"))
