"""What the graph adds to a start, and to a lone request's first token.

python -m benchmarks.overhead
"""

import random
import statistics
import sys
import time

from tokenizers import Tokenizer

from benchmarks import libraries
from benchmarks.servers import OCTAVO, measure_url, post, serving
from benchmarks.workloads import Prompts
from octavo.bench.workloads import Workload
from octavo.models.source import DEFAULT_MODEL, ModelSource

_ROUNDS = 3
_LONE = Workload(streams=1, requests=1, prompt=(32, 32), output=(4, 4))
_BARE = """import os, sys, time
os.environ["RAY_USAGE_STATS_ENABLED"] = os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import ray
from ray import serve
ray.init(include_dashboard=False)
serve.start(http_options={"port": int(sys.argv[-1])})
serve.run(serve.deployment(lambda request: {}, name="Bare").bind(), blocking=True)"""


def main() -> None:
    folder, rng = ModelSource(DEFAULT_MODEL).folder(), random.Random(0)
    prompts = Prompts(Tokenizer.from_file(str(folder / "tokenizer.json")))
    starts: dict[str, list[float]] = {"octavo": [], "bare Serve": []}
    firsts: dict[str, list[float]] = {"octavo": [], "bare engine": []}
    for _ in range(_ROUNDS):
        loads = [prompts.draw(_LONE, rng) for _ in range(45)]
        for name, command in ("bare Serve", [sys.executable, "-c", _BARE]), ("octavo", OCTAVO):
            began = time.perf_counter()
            with serving(command) as (url, _):
                post(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 1})
                starts[name].append(time.perf_counter() - began)
                if name == "octavo":
                    time.sleep(5)
                    results = measure_url(url, DEFAULT_MODEL, loads)
                    firsts[name] += [result.first_token_ms for result in results[5:]]
        results = libraries.isolated(libraries.measure_engine, DEFAULT_MODEL, "fp8", loads)
        firsts["bare engine"] += [result.first_token_ms for result in results[5:]]
    for title, times in ("Seconds to the first answer", starts), ("First token, ms", firsts):
        ours, bare = map(statistics.median, times.values())
        print(f"{title}: {ours:.1f}, and {bare:.1f} for {[*times][1]}: {ours - bare:+.1f}")


if __name__ == "__main__":
    main()
