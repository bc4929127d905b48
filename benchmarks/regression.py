"""Tokens per second beside another checkout of octavo, under `./run serve` and `serve deploy`.

python -m benchmarks.regression OTHER_CHECKOUT [--rounds 5]
"""

import argparse
import contextlib
import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import time
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.cluster import kill_tree
from benchmarks.waiting import until
from octavo.bench.workloads import WARM_UP, WORKLOADS, draw

_URL = "http://127.0.0.1:8000"  # as in serve_config.yaml


@contextlib.contextmanager
def run_serve(checkout: Path) -> Iterator[str]:
    with servers.serving([str(checkout / "run"), "serve"]) as (url, _):
        yield url


@contextlib.contextmanager
def serve_deploy(checkout: Path) -> Iterator[str]:
    """Starts Ray as docs/deploy.md does, and deploys the checkout's own serve_config.yaml."""
    scripts = checkout / ".venv/bin"
    own = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment, quiet = os.environ | own, subprocess.DEVNULL
    start = scripts / "ray", "start", "--head", "--block", "--disable-usage-stats"
    deploy = scripts / "serve", "deploy", "serve_config.yaml"
    with subprocess.Popen(start, cwd=checkout, env=environment, stdout=quiet) as ray:
        try:
            until(lambda: not subprocess.call(deploy, cwd=checkout, env=environment, stderr=quiet))
            until(_is_healthy)
            yield _URL
        finally:
            kill_tree(psutil.Process(ray.pid))


def _is_healthy() -> bool:
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{_URL}/health", timeout=10):
        return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout in which ./run has installed")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    checkouts = [Path(__file__).parent.parent, options.other.absolute()]
    speeds: dict[tuple[str, str, Path], list[float]] = defaultdict(list)
    starts, rng = {"./run serve": run_serve, "serve deploy": serve_deploy}, random.Random(0)
    for turn in range(options.rounds):
        warm_up, *loads = (draw(workload, rng) for workload in (WARM_UP, *WORKLOADS.values()))
        for name, start in starts.items():
            for checkout in checkouts[:: -1 if turn % 2 else 1]:
                with start(checkout) as url:
                    servers.measure_url(url, "any", [warm_up])
                    time.sleep(3)
                    results = servers.measure_url(url, "any", loads)
                    with urllib.request.urlopen(f"{url}/health") as response:
                        kernels = json.load(response)["runtime"]["kernels"]
                found = [round(result.tokens_per_second, 2) for result in results]
                print(f"round {turn + 1}, {name}, {checkout}, {kernels}: {found}", file=sys.stderr)
                for workload, speed in zip(WORKLOADS, found, strict=True):
                    speeds[name, workload, checkout].append(speed)
    print("| start | workload | this checkout | the other | ratio |\n|---|---|--:|--:|--:|")
    for name, workload in dict.fromkeys(key[:2] for key in speeds):
        ours, its = (statistics.median(speeds[name, workload, each]) for each in checkouts)
        print(f"| {name} | {workload} | {ours:.4g} | {its:.4g} | {ours / its:.3f} |")


if __name__ == "__main__":
    main()
