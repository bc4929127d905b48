"""`octavo serve` when something is wrong at its start."""

import shutil
import signal
import socket
import sys

import pytest
import torch

from deployments import local_cluster
from octavo.cli import main
from tests.support.engines import MODEL, ROOT, edit_config
from tests.support.live_server import BIN, PATIENCE, Process
from tests.support.waiting import free_port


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
        (["--host", "0.0.0.0"], "allow_unauthenticated"),
        (["--min-replicas", "9999"], "9999 generator"),
        (["--tensor-parallel-size", "4"], "3 KV heads"),
        (["--embedding-model", MODEL], "no sentence-transformers model"),
        (["--lora-modules", "a=/no/adapter", "b=/nor/this"], "/no/adapter"),
    ],
)
def test_a_mistake_ends_in_one_line_before_ray_starts(smol, monkeypatch, capfd, arguments, named):
    monkeypatch.setattr(sys, "argv", ["octavo", "serve", "--port", str(free_port()), *arguments])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(local_cluster, "_own_ray", lambda _: pytest.fail("it starts Ray"))
    with pytest.raises(SystemExit) as ended:
        main.main()
    assert named in last_line(ended.value.code, "".join(capfd.readouterr()))


@pytest.mark.parametrize(
    ("arguments", "key", "named"),
    [
        ("serve", "", "OCTAVO_API_KEY is set but empty"),
        ("route --prefill http://a 1 --decode http://b", "", "OCTAVO_API_KEY is set but empty"),
        ("route --prefill http://a 1 --decode http://b --host ::", None, "allow_unauthenticated"),
        ("replay tests/web/recording-v1.jsonl --host 0.0.0.0", None, "--allow-unauthenticated"),
    ],
)
def test_no_command_opens_a_server_by_accident(arguments, key, named):
    env = {} if key is None else {"OCTAVO_API_KEY": key}
    with Process(BIN / "octavo", *arguments.split(), env=env, cwd=ROOT) as process:
        assert named in last_line(process.popen.wait(60), process.output)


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
