"""`./run gpu` keeps its deadlines and its results, and its report makes tables and tile choices."""

import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from tests.support.engines import ROOT

TILES = "kernels/octavo_kernels/gpu/gemm/tuned_tiles.json"
KEY = "W8A8 128x128, 1 tokens"
PAGE = "docs/reference/benchmarks.md"
# As tests/support/backends.py once did: a model's logits on the host, less an engine's.
MIXED_TEST = """
import pytest
from tests.kernels.gpu.conftest import pretend, uninterpreted
from tests.support.engines import load, logits_of, relative_error, request, save_tiny
import torch

@pytest.mark.gpu
def test_logits(tmp_path, uninterpreted):
    model = save_tiny(tmp_path, num_hidden_layers=1)
    engine = load(tmp_path, device="cuda", max_model_len=4, max_num_seqs=1)
    logits, _ = logits_of(engine, request("target", [1, 2], 1))
    assert relative_error(logits, model(torch.tensor([[1, 2]])).logits[0, -1:]) < 1
"""


def rehearse(folder, *arguments):
    """Runs `./run gpu --rehearse`, on a Python in which Ray and pydantic cannot be imported."""
    (hidden := folder / "hidden").mkdir()
    (hidden / "sitecustomize.py").write_text(
        "import sys; sys.modules.update(ray=None, pydantic=None)"
    )
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(hidden)}
    command = [ROOT / "run", "gpu", "--rehearse", "--out", folder, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, cwd=folder)


def report(folder, *arguments):
    command = [sys.executable, "-m", "benchmarks.gpu.report", folder, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def read(folder, stage):
    return json.loads((folder / f"{stage}.json").read_text())


@pytest.fixture(scope="module")
def rehearsed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    done = rehearse(folder, "--only", "engine", "sweep")
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.fixture
def checkout(tmp_path):
    for name in TILES, PAGE:
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, tmp_path / name)
    return tmp_path


@pytest.mark.slow
def test_the_engine_stage_checks_the_reference_batches_chunks_and_preemption(rehearsed):
    checks = read(rehearsed, "engine")["checks"]
    for words in "near the reference", "among 3 streams", "in chunks of", "after a preemption":
        assert [check["passed"] for check in checks if words in check["name"]] == [True]


@pytest.mark.slow
def test_a_rehearsal_gives_no_time_and_writes_nothing(rehearsed, checkout):
    engine, sweep = read(rehearsed, "engine"), read(rehearsed, "sweep")
    rows = engine["decode"] + engine["prefill"] + engine["transformers"] + sweep["attention"]
    rows += sweep["gemm"] + sweep["gemm"][0]["tiles"] + sweep["small_kernels"]
    times = {value for row in rows for name, value in row.items() if name.endswith("seconds")}
    assert times == set(engine["limits"].values()) == {None}
    assert engine["card"] == "pretend GPU"
    done = report(rehearsed, "--write", "--root", checkout)
    assert done.returncode == 1 and "rehearsal" in done.stderr and "µs" not in done.stdout
    assert all((checkout / name).read_text() == (ROOT / name).read_text() for name in (TILES, PAGE))


@pytest.mark.slow
def test_a_cards_results_become_the_manuals_tables_and_the_kernels_tiles(
    rehearsed, checkout, monkeypatch
):
    from octavo_kernels.gpu.gemm import tiles
    from octavo_kernels.gpu.launch import GpuSpec

    rng = random.Random(0)

    def timed(row):
        return {name: rng.uniform(1, 2) if each is None else each for name, each in row.items()}

    for name in "engine", "sweep":
        stage = json.loads((rehearsed / f"{name}.json").read_text(), object_hook=timed)
        if name == "sweep":
            # The tiny projections share their sizes, and the last of a size counts.
            swept = [row for row in stage["gemm"] if row["key"] == KEY][-1]
            wrong, fastest = swept["tiles"][-2:]
            wrong |= {"seconds": 0.1, "same_bits": False}
            fastest["seconds"], swept["scaled_mm_seconds"] = 0.5, 0.2
            swept["scaled_mm_same_bits"] = True
        (checkout / f"{name}.json").write_text(
            json.dumps(stage | {"rehearsal": False, "card": "X"})
        )
    done = report(checkout, "--write", "--root", checkout)
    assert done.returncode == 0, done.stderr
    for words in (
        "decode of 1,",
        "prefill of 5",
        "1 x 1 at 4; 1 x 1 at 2",
        "| RoPE",
        "X, with Python",
    ):
        assert words in done.stdout
    assert done.stdout in (checkout / PAGE).read_text()

    monkeypatch.setattr(tiles, "_table", lambda: json.loads((checkout / TILES).read_text()))
    shape = tiles.GemmShape(1, 128, 128, False, 0, 1, 1, 1, False)
    measured, other = (GpuSpec(name, 9, 4, 96 << 10, 1 << 30) for name in "XY")
    assert tiles.choose_tile(shape, measured) == tiles.Tile(**fastest["tile"])
    assert tiles.choose_tile(shape, other) == tiles.Tile(**swept["tiles"][0]["tile"])
    assert tiles.prefers_scaled_mm(shape, measured) and not tiles.prefers_scaled_mm(shape, other)


def test_a_test_that_mixes_devices_fails_the_rehearsal(tmp_path):
    (tmp_path / "test_mixed.py").write_text(MIXED_TEST)
    done = rehearse(tmp_path, "--only", "tests", "--tests", "test_mixed.py")
    assert done.returncode == 1 and "tests: failed" in done.stdout
    (failure,) = read(tmp_path, "tests")["checks"]
    assert "on the same device" in failure["detail"]


def test_a_stage_that_overruns_is_ended_and_the_next_one_starts(tmp_path):
    done = rehearse(tmp_path, "--only", "engine", "sweep", "--seconds", "0.5")
    assert done.returncode == 1
    assert [read(tmp_path, name)["status"] for name in ("engine", "sweep")] == ["timed out"] * 2
    assert "| sweep | timed out |" in report(tmp_path).stdout
