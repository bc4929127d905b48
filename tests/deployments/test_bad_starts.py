"""`octavo serve` when something is wrong at its start."""

import re
import shutil
import signal
import socket
import sys

import pytest
import torch

from benchmarks.waiting import free_port
from octavo import cli
from tests.deployments.live import BIN, PATIENCE, Process, fetch
from tests.support import MODEL, ROOT, edit_config, save_tiny


def last_line(status, output):
    assert status and "Traceback" not in output
    (line,) = (line for line in output.splitlines() if line.startswith("octavo: "))
    assert output.endswith(line + "\n")
    return line


def last_words(*arguments):
    with Process(BIN / "octavo", "serve", "--port", free_port(), *arguments) as process:
        return last_line(process.popen.wait(PATIENCE), process.output)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["/no/such/folder"], "/no/such/folder"),
        (["nobody/nothing", "--local-files-only"], "nobody/nothing"),
        (["--max-modl-len", "5"], "--max-model-len"),
        (["--max-model-len", "9000"], "8192"),
        (["--chat-template", "nowhere.jinja"], "nowhere.jinja"),
        (["--min-replicas", "9999"], "9999 generator"),
        (["--tensor-parallel-size", "4"], "3 KV heads"),
        (["--embedding-model", MODEL], "no sentence-transformers model"),
        (["--lora-modules", "a=/no/adapter", "b=/nor/this"], "/no/adapter"),
    ],
)
def test_a_mistake_ends_in_one_line_before_ray_starts(smol, monkeypatch, capfd, arguments, named):
    monkeypatch.setattr(sys, "argv", ["octavo", "serve", "--port", str(free_port()), *arguments])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.embedded, "_own_ray", lambda _: pytest.fail("it starts Ray"))
    with pytest.raises(SystemExit) as ended:
        cli.main()
    assert named in last_line(ended.value.code, "".join(capfd.readouterr()))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_missing_gpu_ends_in_one_line(smol):
    assert "need 1 GPU" in last_words("--device", "cuda")


def test_a_taken_port_ends_in_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in last_words("--port", taken.getsockname()[1])


def test_a_failure_inside_a_replica_ends_in_one_line(tiny, sentencepiece, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    shutil.copytree(sentencepiece, folder, dirs_exist_ok=True)
    edit_config(folder, num_hidden_layers=3)
    assert (
        last_words(folder) == "octavo: the checkpoint lacks model.layers.2.input_layernorm.weight"
    )


ANNOUNCED = """
import pathlib, signal, sys
from octavo import cli
from tests.api.rig import serving
from tests.deployments.live import fetch

small = {"max_model_len": 8, "max_num_batched_tokens": 4, "kv_cache_dtype": "fp8"}
with serving(pathlib.Path(sys.argv[1]), enforce_eager=True, **small) as rig:
    cli._announce("tiny", rig.url, fetch(f"{rig.url}/health")[1]["runtime"], None)
    signal.pause()
"""


def test_kernels_that_fail_their_check_show_in_the_log_and_in_health(sentencepiece, tmp_path):
    """In a fresh process Triton's interpreter is unrepaired, and gets a bfloat16 dot wrong."""
    pytest.importorskip("triton")
    experts = {"num_local_experts": 3, "num_hidden_layers": 1, "vocab_size": 320}
    save_tiny(tmp_path, "mixtral", **experts)
    shutil.copytree(sentencepiece, tmp_path, dirs_exist_ok=True)
    env = {"OCTAVO_KERNELS": "triton-bf16", "TRITON_INTERPRET": "1"}
    with Process(sys.executable, "-c", ANNOUNCED, tmp_path, env=env, cwd=ROOT) as process:
        process.patience = 0
        process.wait_for("octavo is ready")
        assert "the slow reference stands in for the linear kernel" in process.output
        url = re.search(r"ready at (\S+)/v1", process.output)[1]
        runtime = fetch(f"{url}/health")[1]["runtime"]
        assert "linear" in runtime["failed_kernels"] and runtime["kv_cache_dtype"] == "fp8"
        asked = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True}
        assert fetch(f"{url}/v1/completions", asked)[1]["usage"]["completion_tokens"] == 3
