"""Measures what Ray Serve adds to start-up time, TTFT and CPU use, over the bare engine.

python -m benchmarks.server.overhead [start] [first-token] [cores]
"""

import contextlib
import random
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import psutil
from tokenizers import Tokenizer

from benchmarks.common.arguments import run_parts
from benchmarks.common.servers import OCTAVO, measure_url, post, serving
from benchmarks.common.workloads import Prompts
from octavo.cli.bench.workloads import (
    TEMPERATURE,
    TOP_P,
    WARM_UP,
    WORKLOADS,
    Load,
    Workload,
    sample_load,
)
from octavo.engine.config import EngineConfig
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.startup.build import load_engine
from octavo.engine.types import Request
from octavo.machine import usable_cores
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource

_APART = 0.2  # seconds between lone requests
_LONE = Workload(streams=1, requests=9, prompt=(32, 32), output=(4, 4))
_PARTS = "Generator", "Ingress", "Proxy", "Detokenizer", "Client", "Others"
_BARE = """import os, sys, time
os.environ["RAY_USAGE_STATS_ENABLED"] = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import ray
from ray import serve
ray.init(include_dashboard=False)
serve.start(http_options={"port": int(sys.argv[-1])})
serve.run(serve.deployment(lambda request: {}, name="Bare").bind(), blocking=True)"""


def starts() -> tuple[list[float], ...]:
    """Returns the seconds to a first answer, for octavo and for an empty Serve application."""
    seconds: tuple[list[float], ...] = [], []
    for _ in range(3):
        for times, command in zip(seconds, (OCTAVO, [sys.executable, "-c", _BARE]), strict=True):
            began = time.perf_counter()
            with serving(command) as (url, _):
                post(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 1})
                times.append(time.perf_counter() - began)
    return seconds


def first_tokens() -> tuple[list[float], ...]:
    """Returns TTFTs in ms, over HTTP and from the bare engine.

    The two take turns, since the machine's speed drifts by more than they differ.
    """
    source, rng = ModelSource(DEFAULT_MODEL), random.Random(0)
    prompts = Prompts(Tokenizer.from_file(str(source.folder() / "tokenizer.json")))
    engine, served, bare = load_engine(EngineConfig(source)), [], []
    with serving(OCTAVO) as (url, _):
        for _ in range(15):
            requests = prompts.sample_load(_LONE, rng).requests
            load = Load(1, [replace(request, due=n * _APART) for n, request in enumerate(requests)])
            served.append(measure_url(url, DEFAULT_MODEL, [load])[0].first_token_ms)
            times = []
            for request in requests:
                time.sleep(_APART / 2)
                began = time.perf_counter()
                engine.add(Request("", request.ids, SamplingParams(1, TEMPERATURE, TOP_P)))
                engine.step()
                times.append(1e3 * (time.perf_counter() - began))
            bare.append(statistics.median(times))
    return served, bare


def cpu_seconds(pid: int) -> dict[str, float]:
    """Returns the CPU time that each part of the server, and this client, has used so far."""
    server = psutil.Process(pid)
    seconds = dict.fromkeys(_PARTS, 0.0) | {"Client": sum(psutil.Process().cpu_times()[:2])}
    for process in server, *server.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            title = "".join(process.cmdline()[:1])
            part = next((part for part in _PARTS if part in title), "Others")
            seconds[part] += sum(process.cpu_times()[:2])
    return seconds


def cores() -> None:
    """Reports each part's share of the cores.

    CPU time, unlike throughput, shows a small cost on a machine whose speed drifts.
    """
    print("| Workload | Interval, ms |", " | ".join(_PARTS), "|")
    rng = random.Random(0)
    for interval, names in ("50", ["idle", "solo", "chat"]), ("200", ["solo", "chat"]):
        flags = "--disable-speculation", "--stream-interval-ms", interval
        with serving([*OCTAVO, *flags]) as (url, pid):
            measure_url(url, DEFAULT_MODEL, [sample_load(WARM_UP, rng)])
            for name in names:
                time.sleep(3)
                before, began = cpu_seconds(pid), time.perf_counter()
                if name == "idle":
                    time.sleep(10)
                else:
                    measure_url(url, DEFAULT_MODEL, [sample_load(WORKLOADS[name], rng)])
                there = usable_cores() * (time.perf_counter() - began)
                after = cpu_seconds(pid)
                shares = (f"{(after[part] - before[part]) / there:.1%}" for part in _PARTS)
                print("|", " | ".join([name, interval, *shares]), "|", flush=True)


def compare(title: str, times: tuple[list[float], ...]) -> None:
    ours, bare = map(statistics.median, times)
    print(f"{title}: {ours:.1f}, and {bare:.1f} bare: {ours - bare:+.1f}", flush=True)


if __name__ == "__main__":
    parts: dict[str, Callable[[], None]] = {
        "start": lambda: compare("Seconds to the first answer", starts()),
        "first-token": lambda: compare("First token, ms", first_tokens()),
        "cores": cores,
    }
    run_parts(__doc__, parts)
