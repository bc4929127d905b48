"""The process of one stage, which `suite` starts with: STAGE SECONDS and its own arguments."""

import contextlib
import importlib
import platform
import sys
import time
from dataclasses import replace

import torch
import transformers
import triton

from benchmarks.gpu.plan import REHEARSAL, Plan
from benchmarks.gpu.results import Results
from benchmarks.gpu.suite import parse_arguments
from tests.support.model_shapes import SHAPES
from tests.support.pretend_gpu import NAME, pretend_gpu


def main() -> None:
    name, seconds, *words = sys.argv[1:]
    arguments = parse_arguments(words)
    plan = REHEARSAL if arguments.rehearse else Plan()
    if unknown := set(arguments.shapes or ()) - SHAPES.keys():
        sys.exit(f"there is no shape {min(unknown)!r}; there are {', '.join(SHAPES)}")
    plan = replace(
        plan,
        engine_shapes=tuple(arguments.shapes or plan.engine_shapes),
        tests=tuple(arguments.tests or ()),
        deadline=time.monotonic() + float(seconds),
    )
    results = Results.load(arguments.out / f"{name}.json")
    versions = {module.__name__: module.__version__ for module in (torch, triton, transformers)}
    results.update(
        card=NAME if plan.rehearsal else torch.cuda.get_device_name(),
        versions={"Python": platform.python_version()} | versions,
    )
    # Compiling needs no device, and each test's fixture brings its own.
    pretends = plan.rehearsal and name not in ("compile", "tests")
    with pretend_gpu() if pretends else contextlib.nullcontext(), results.attempt(name):
        importlib.import_module(f"benchmarks.gpu.{name}_stage").run(plan, results)
    sys.exit(1 if results.failures() else 0)


if __name__ == "__main__":
    main()
