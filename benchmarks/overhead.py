"""What the graph adds to a start, and to a lone request's first token.

python -m benchmarks.overhead
"""

import random
import statistics
import sys
import time
from dataclasses import replace

from tokenizers import Tokenizer

from benchmarks.servers import OCTAVO, measure_url, post, serving
from benchmarks.workloads import Prompts
from octavo.bench.workloads import TEMPERATURE, TOP_P, Load, Workload
from octavo.engine.config import EngineConfig
from octavo.engine.loader import load_engine
from octavo.engine.messages import Request, SamplingParams
from octavo.models.source import DEFAULT_MODEL, ModelSource

_APART = 0.2  # seconds
_LONE = Workload(streams=1, requests=9, prompt=(32, 32), output=(4, 4))
_BARE = """import os, sys, time
os.environ["RAY_USAGE_STATS_ENABLED"] = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import ray
from ray import serve
ray.init(include_dashboard=False)
serve.start(http_options={"port": int(sys.argv[-1])})
serve.run(serve.deployment(lambda request: {}, name="Bare").bind(), blocking=True)"""


def starts() -> tuple[list[float], ...]:
    seconds: tuple[list[float], ...] = [], []
    for _ in range(3):
        for times, command in zip(seconds, (OCTAVO, [sys.executable, "-c", _BARE]), strict=True):
            began = time.perf_counter()
            with serving(command) as (url, _):
                post(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 1})
                times.append(time.perf_counter() - began)
    return seconds


def first_tokens() -> tuple[list[float], ...]:
    """The two take turns, since the machine's speed drifts by more than they differ."""
    source, rng = ModelSource(DEFAULT_MODEL), random.Random(0)
    prompts = Prompts(Tokenizer.from_file(str(source.folder() / "tokenizer.json")))
    engine, served, bare = load_engine(EngineConfig(source)), [], []
    with serving(OCTAVO) as (url, _):
        for _ in range(15):
            jobs = prompts.draw(_LONE, rng).jobs
            load = Load(1, [replace(job, due=n * _APART) for n, job in enumerate(jobs)])
            served.append(measure_url(url, DEFAULT_MODEL, [load])[0].first_token_ms)
            times = []
            for job in jobs:
                time.sleep(_APART / 2)
                began = time.perf_counter()
                engine.add(Request("", job.ids, SamplingParams(1, TEMPERATURE, TOP_P)))
                engine.step()
                times.append(1e3 * (time.perf_counter() - began))
            bare.append(statistics.median(times))
    return served, bare


def main() -> None:
    for title, measure in (
        ("Seconds to the first answer", starts),
        ("First token, ms", first_tokens),
    ):
        ours, bare = map(statistics.median, measure())
        print(f"{title}: {ours:.1f}, and {bare:.1f} bare: {ours - bare:+.1f}", flush=True)


if __name__ == "__main__":
    main()
