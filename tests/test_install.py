"""octavo serves when installed outside the checkout.

Only its dependencies come from this environment.
"""

import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.support.engines import KERNELS, ROOT, save_tiny
from tests.support.live_server import QUESTION, Process, client_of
from tests.support.waiting import free_port

TOKENS = 12
ANSWERING = f"""
import sys
from transformers import AutoTokenizer
from octavo.engine.config import EngineConfig
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.startup.build import load_engine
from octavo.engine.types import Request
from octavo.models.loader.source import ModelSource

tokenizer, ids = AutoTokenizer.from_pretrained(sys.argv[1]), []
prompt = tokenizer.apply_chat_template({QUESTION}, add_generation_prompt=True)["input_ids"]
engine = load_engine(EngineConfig(ModelSource(sys.argv[1]), quantization="none", num_blocks=16))
engine.add(Request("", prompt, SamplingParams({TOKENS}, 0)))
while engine.busy:
    ids += [token for output in engine.step() for token in output.tokens]
print(tokenizer.decode(ids), end="")
"""


@pytest.fixture(scope="module")
def chat(tokenizer, tmp_path_factory):
    """The folder of a small random chat model, and the answer that transformers gets from it."""
    folder = tmp_path_factory.mktemp("chat")
    model = save_tiny(folder, vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    (ids,) = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
    return folder, tokenizer.decode(ids[prompt.input_ids.shape[1] :])


def install(folder, source, env=None):
    venv.create(folder / "venv")
    python = folder / "venv/bin/python"
    (packages,) = (folder / "venv/lib").glob("python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    with Process(python, "-m", "pip", "install", *options, source, env=env, cwd=folder) as pip:
        assert pip.popen.wait() == 0
    script = "import octavo, deployments; print(octavo.__file__, deployments.__file__)"
    paths = subprocess.check_output([python, "-c", script], cwd=folder, text=True).split()
    assert all(path.startswith(str(packages)) for path in paths)


def serves(folder, model, answer):
    port = free_port()
    flags = "--port", port, "--warmup-batches", 1, "--quantization", "none"
    with Process(folder / "venv/bin/octavo", "serve", model, *flags, cwd=folder) as server:
        server.wait_for("octavo is ready")
        create = client_of(f"http://127.0.0.1:{port}").chat.completions.create
        asked = {"model": str(model), "messages": QUESTION, "temperature": 0, "max_tokens": TOKENS}
        assert create(**asked).choices[0].message.content == answer
        chunks = create(**asked, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer
        return server.output


@pytest.mark.slow
def test_a_wheel_built_from_the_source_archive_serves(chat, tmp_path):
    """Optimising takes most of a build, and every other test runs the optimised kernels."""
    options = "--no-isolation", "--config-setting=cmake.define.CMAKE_CXX_FLAGS_RELEASE=-O0 -DNDEBUG"
    subprocess.run([sys.executable, "-m", "build", *options, "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    install(tmp_path, wheel)
    assert f"{KERNELS[0]} kernels" in serves(tmp_path, *chat)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_git_url_installs_with_no_compiler_and_says_so(chat, tmp_path):
    install(tmp_path, f"git+{ROOT.as_uri()}", {"CXX": "/bin/false", "CC": "/bin/false"})
    command = [tmp_path / "venv/bin/python", "-c", ANSWERING, chat[0]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "slow reference ops" in done.stderr and done.stdout == chat[1], done.stderr
