"""Compares throughput with another checkout of octavo, under `./run serve` and `serve deploy`.

python -m benchmarks.cpu.regression OTHER_CHECKOUT [--rounds 4]

Both servers stay up and take turns on the same seeded requests, since a machine's speed drifts.
"""

import contextlib
import json
import os
import random
import secrets
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import psutil
import yaml

from benchmarks.common import servers
from benchmarks.common.arguments import make_parser
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS, Workload, sample_load
from tests.support.cluster import kill_tree
from tests.support.waiting import free_port, until

_SOLO_TURNS = 4  # in each round, since one stream is the shortest and the noisiest workload


@contextlib.contextmanager
def run_serve(checkout: Path) -> Iterator[str]:
    """Starts the checkout with `./run serve`, and yields its URL."""
    with servers.serving([str(checkout / "run"), "serve"]) as (url, _):
        yield url


@contextlib.contextmanager
def serve_deploy(checkout: Path) -> Iterator[str]:
    """Starts Ray as the manual does, and deploys the checkout's config, on free ports."""
    scripts, (port, ray_port, dashboard) = checkout / ".venv/bin", (free_port() for _ in range(3))
    own = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    environment, url = os.environ | own, f"http://127.0.0.1:{port}"
    config = yaml.safe_load((checkout / "serve_config.yaml").read_text())
    config["http_options"]["port"] = port
    start = [f"{scripts}/ray", "start", "--head", "--block", "--disable-usage-stats"]
    start += f"--port {ray_port} --dashboard-port {dashboard}".split()
    with (
        tempfile.NamedTemporaryFile("w", suffix=".yaml") as file,
        subprocess.Popen(start, cwd=checkout, env=environment, stdout=subprocess.DEVNULL) as ray,
    ):
        yaml.dump(config, file)
        file.flush()
        deploy = [f"{scripts}/serve", "deploy", file.name, "-a", f"http://127.0.0.1:{dashboard}"]
        try:
            until(
                lambda: not subprocess.run(deploy, env=environment, capture_output=True).returncode
            )
            until(lambda: kernels_of(url))
            yield url
        finally:
            kill_tree(psutil.Process(ray.pid))


def kernels_of(url: str) -> str | None:
    """Returns the name of the kernels that a server runs, or None until it is healthy."""
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=10) as reply:
        return str(json.load(reply)["runtime"]["kernels"])
    return None


def take_turns(
    urls: list[str], workload: Workload, turns: int, rng: random.Random
) -> list[list[float]]:
    """Returns each server's tokens per second in each turn. Their order alternates."""
    speeds = []
    for turn in range(turns):
        load, found = sample_load(replace(workload, requests=workload.streams), rng), {}
        for url in reversed(urls) if turn % 2 else urls:
            (result,) = servers.measure_url(url, "any", [load], seed=turn)
            found[url] = round(result.tokens_per_second, 2)
        speeds.append([found[url] for url in urls])
    return speeds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("other", type=Path, help="a checkout in which ./run has installed")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options, rng = parser.parse_args(), random.Random(0)
    checkouts = [Path(__file__).parents[2], options.other.absolute()]
    print("| start | workload | this checkout | the other | median ratio |\n|---|---|--:|--:|--:|")
    for name, start in {"./run serve": run_serve, "serve deploy": serve_deploy}.items():
        with contextlib.ExitStack() as stack:
            urls = [stack.enter_context(start(checkout)) for checkout in checkouts]
            print("kernels:", *map(kernels_of, urls), file=sys.stderr)
            take_turns(urls, WARM_UP, 2, rng)
            for label in options.workloads:
                workload = WORKLOADS[label]
                turns = options.rounds * (_SOLO_TURNS if workload.streams == 1 else 1)
                speeds = take_turns(urls, workload, turns, rng)
                print(speeds, file=sys.stderr)
                ours, its = map(statistics.median, zip(*speeds, strict=True))
                ratio = statistics.median(a / b for a, b in speeds)
                print(f"| {name} | {label} | {ours:.4g} | {its:.4g} | {ratio:.3f} |", flush=True)


if __name__ == "__main__":
    main()
