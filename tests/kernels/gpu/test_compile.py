"""The variants that a launcher can choose compile for their cards, with no GPU at hand.

A covering subset is compiled, or with EVERY_VARIANT=1 all of them.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.engines import ROOT

pytest.importorskip("triton")
from tests.support.triton_variants import COVERING_ATTENTION, GPUS

pytestmark = pytest.mark.timeout(1500)
FP8_INSTRUCTIONS = {89: "mma.sync", 90: "wgmma", 100: "tcgen05"}
SUBSET = [] if os.environ.get("EVERY_VARIANT") == "1" else ["--covering"]


@pytest.fixture(scope="module")
def reports():
    def compile_for(sm):
        environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
        command = ["nice", sys.executable, "-m", "tests.support.triton_variants", str(sm), *SUBSET]
        lines = subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()
        return list(map(json.loads, lines))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(GPUS, pool.map(compile_for, GPUS), strict=True))


@pytest.mark.parametrize("sm", GPUS)
def test_every_kernel_compiles_with_no_spill_and_fits_shared_memory(reports, sm):
    sources = "".join(path.read_text() for path in ROOT.glob("kernels/octavo_kernels/gpu/*.py"))
    assert len({report["kernel"] for report in reports[sm]}) == sources.count("\n@kernel\n")
    assert [r for r in reports[sm] if r["spilled"] or r["shared"] > GPUS[sm].shared_bytes] == []


@pytest.mark.parametrize("sm", FP8_INSTRUCTIONS)
def test_the_fp8_gemm_is_on_fp8_tensor_cores_at_every_tile(reports, sm):
    matmuls = [r for r in reports[sm] if r["kernel"] == "_gemm" and "float8" in r["types"][1]]
    assert len({(r["constants"]["OUTPUTS"], r["constants"]["TOKENS"]) for r in matmuls}) == 3
    for report in matmuls:
        (instruction,) = report["instructions"]
        assert instruction.startswith(FP8_INSTRUCTIONS[sm])
        assert instruction.endswith("f8f6f4") or ".e4m3.e4m3" in instruction


@pytest.mark.parametrize("sm", GPUS)
def test_each_dot_keeps_its_instruction_family_and_loads_ahead(reports, sm):
    dots = [report for report in reports[sm] if report["kernel"] in ("_gemm", "_paged_attention")]
    assert sum(report["kernel"] == "_paged_attention" for report in dots) >= len(COVERING_ATTENTION)
    families = {name.partition(".")[0] for report in dots for name in report["instructions"]}
    assert families == {{80: "mma", 89: "mma", 90: "wgmma", 100: "tcgen05"}[sm]}
    assert [report for report in dots if report["waiting_loads"] != 0 or report["serialized"]] == []
