"""Stage 4: a few layers with int4 weights, checked and timed as in the engine stage."""

from dataclasses import asdict

from benchmarks.gpu.engine_stage import check_and_time
from benchmarks.gpu.plan import Plan
from benchmarks.gpu.results import Results
from benchmarks.gpu.timing import measure_limits, release_memory
from octavo_kernels import available

_LAYERS = {"num_hidden_layers": 3}  # the middle one has a last projection of four bits


def run(plan: Plan, results: Results) -> None:
    results.update(limits=asdict(measure_limits(plan.peak_size, "triton-fp8" in available("cuda"))))
    for shape in plan.engine_shapes:
        with results.attempt(name := f"{shape} in int4"):
            check_and_time(name, plan.shape(shape) | _LAYERS, plan, results, "int4")
        release_memory()
