"""Checks and times the GPU path in six stages, the most valuable first, within nine minutes.

python -m benchmarks.gpu.suite [--out DIR] [--only STAGE] [--rehearse] [--shapes NAME...]

`./run gpu` runs this. Each stage is a process of its own with a deadline, and keeps DIR/STAGE.json
up to date as it goes, so a crash or a kill loses only what was being measured. It uses random
weights, and needs no network, Ray or pydantic.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common.arguments import make_parser
from benchmarks.gpu.results import Results

ROOT = Path(__file__).parents[2]
# Each stage's share of the time. What one leaves unused goes to the next.
STAGES = {
    "compile": 0.12,
    "engine": 0.23,
    "blocks": 0.2,
    "low_bit": 0.12,
    "sweep": 0.13,
    "tests": 0.2,
}
_SECONDS, _REHEARSAL_SECONDS = 530, 1200
_LOG_LINES = 30  # of a failed stage, to print


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu", help="default: build/gpu")
    parser.add_argument("--only", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument(
        "--rehearse", action="store_true", help="use a pretend GPU and tiny sizes; time nothing"
    )
    parser.add_argument("--shapes", nargs="+", help="the engine stage's; default: Llama-3.1-8B")
    parser.add_argument("--tests", nargs="+", help="the tests stage's files; default: all")
    parser.add_argument("--seconds", type=float, help=f"for all stages; default: {_SECONDS}")
    return parser.parse_args(words)


def run_stage(name: str, arguments: argparse.Namespace, seconds: float) -> bool:
    """Runs one stage for at most so many seconds, and returns whether it passed."""
    file, log = (arguments.out / f"{name}.{suffix}" for suffix in ("json", "log"))
    Results(file, {"stage": name, "rehearsal": arguments.rehearse, "status": "unfinished"}).save()
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    environment["TRITON_INTERPRET"] = "1" if arguments.rehearse and name != "compile" else "0"
    if arguments.rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", "benchmarks.gpu.stage", name, str(seconds), *sys.argv[1:]]
    started = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        status = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        status = "timed out"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its compilers and test workers too
        process.wait()
    results, took = Results.load(file), round(time.monotonic() - started)
    results.update(status=status, seconds=took)
    if status != "passed":
        print(*log.read_text(errors="replace").splitlines()[-_LOG_LINES:], sep="\n")
    print(f"{name}: {status} in {took} s", *results.failures(), sep="\n  ", flush=True)
    return status == "passed"


def main() -> None:
    arguments = parse_arguments(sys.argv[1:])
    # Exiting by an exception also ends the running stage, which would otherwise keep the GPU.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    seconds = arguments.seconds or (_REHEARSAL_SECONDS if arguments.rehearse else _SECONDS)
    shares = {name: share for name, share in STAGES.items() if name in arguments.only}
    deadline, passed = time.monotonic(), []
    if arguments.rehearse:
        print("Rehearsing on a pretend GPU. Nothing is timed.", flush=True)
    else:
        has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
        if subprocess.run([sys.executable, "-c", has_gpu]).returncode:
            sys.exit("torch sees no GPU. To run without one, give --rehearse.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name, share in shares.items():
        deadline += seconds * share / sum(shares.values())
        passed.append(run_stage(name, arguments, deadline - time.monotonic()))
    print(f"For the tables, run: python -m benchmarks.gpu.report {arguments.out}")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
