"""The GPU benchmark's command runs from end to end, at sizes where its figures mean nothing."""

import subprocess
import sys

import pytest

from tests.support.engines import ROOT

# As `python -m`, but on a machine like those of `./run gpu`, which have neither Ray nor pydantic.
LAUNCHER = """
import runpy, sys
sys.modules.update(ray=None, pydantic=None)
import torch
if not torch.cuda.is_available():
    from tests.support.triton_interpreter import speed_up, repair
    repair()
    speed_up()
    torch.set_num_threads(1)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def printed():
    command = [sys.executable, "-c", LAUNCHER, "benchmarks.gpu.suite", "--smoke"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "row",
    ["down", "experts", "attention", "norm", "rotary", "sample", "decode, batch 2", "prefill"],
)
def test_every_row_is_reported(printed, row):
    assert f"\n| {row}" in printed


def test_the_shapes_have_the_published_sizes(printed):
    assert "Llama-3.1-8B: 8.0 B parameters" in printed
    assert "Qwen3-30B-A3B: 30.5 B parameters, 3.3 B active" in printed
