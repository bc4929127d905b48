"""The variants that a launcher can choose compile for their cards, with no GPU at hand.

A covering subset is compiled, or with EVERY_VARIANT=1 all of them, and those that the two published
shapes launch on an H100.
"""

import functools
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.engines import ROOT

pytest.importorskip("triton")
from tests.support.triton_compiler import GPUS
from tests.support.triton_variants import COVERING_ATTENTION

pytestmark = pytest.mark.timeout(1500)
FAMILIES = {80: "mma", 89: "mma", 90: "wgmma", 100: "tcgen05"}
SUBSET = () if os.environ.get("EVERY_VARIANT") == "1" else ("--covering",)


@functools.cache
def compiled(sm, *options):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = ["nice", sys.executable, "-m", "tests.support.triton_variants", str(sm), *options]
    lines = subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()
    return list(map(json.loads, lines))


def reports(sm, *kernels):
    found = compiled(sm, *SUBSET) + (compiled(sm, "--shapes") if sm == 90 else [])
    return [report for report in found if not kernels or report["kernel"] in kernels]


@pytest.mark.parametrize(
    "sm", [sm if sm == 90 else pytest.param(sm, marks=pytest.mark.slow) for sm in GPUS]
)
def test_every_kernel_compiles_with_no_spill_and_fits_shared_memory(sm):
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/octavo_kernels/gpu/**/*.py"))
    kernels = set(re.findall(r"^@kernel\ndef (\w+)", sources, re.MULTILINE))
    assert kernels - {r["kernel"] for r in reports(sm)} == ({"_quantize"} if sm == 80 else set())
    assert [r for r in reports(sm) if r["spilled"] or r["shared"] > GPUS[sm].shared_bytes] == []


@pytest.mark.parametrize("sm", [89, 90, 100])
def test_the_fp8_gemm_is_on_fp8_tensor_cores_at_every_tile(sm):
    matmuls = [report for report in reports(sm, "_gemm") if "float8" in report["types"][1]]
    assert len({(r["constants"]["OUTPUTS"], r["constants"]["TOKENS"]) for r in matmuls}) == 5
    for report in matmuls:
        (instruction,) = report["instructions"]
        assert instruction.startswith(FAMILIES[sm])
        assert instruction.endswith("f8f6f4") or ".e4m3.e4m3" in instruction


@pytest.mark.parametrize("sm", GPUS)
def test_the_gemm_adds_each_step_in_float32_and_not_in_the_tensor_core(sm):
    """The interpreter cannot show what the FP8 accumulator loses. Attention's sum is chained."""
    assert {report["chained_dots"] for report in reports(sm, "_gemm")} == {0}
    assert all(report["chained_dots"] for report in reports(sm, "paged_attention"))


@pytest.mark.parametrize("sm", GPUS)
def test_each_dot_keeps_its_instruction_family_and_loads_ahead(sm):
    assert len(reports(sm, "paged_attention")) >= len(COVERING_ATTENTION)
    dots = reports(sm, "_gemm", "paged_attention")
    families = {name.partition(".")[0] for report in dots for name in report["instructions"]}
    assert families == {FAMILIES[sm]}
    assert [report for report in dots if report["serialized"]] == []
    # A low-bit weight's scales are two bytes each, which is too few for an asynchronous copy.
    assert [r for r in dots if r["waiting_loads"] != 0 and not r["constants"].get("BITS")] == []


def test_a_multiprocessor_of_an_h100_holds_two_programs_of_decode_attention():
    found = [r for r in compiled(90, "--shapes") if r["constants"].get("KEYS")]
    (decode,) = (report for report in found if report["constants"]["LANES"] == 64)
    assert 2 * (decode["shared"] + 1024) <= 228 << 10  # CUDA keeps 1 KiB for each program
