"""Measures the throughput lost to one reader of `/engine/events`, on the chat workload.

python -m benchmarks.server.event_stream [FLAG...]

Runs with and without a reader take turns. Other flags are passed to `octavo serve`.
"""

import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator

from tokenizers import Tokenizer

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, measure_url, serving
from benchmarks.common.workloads import Prompts
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource

_ROUNDS = 5
_LAPSE_SECONDS = 4  # replicas go on making events for three seconds after a reader leaves
_WATCHER = """import json, sys, urllib.request
for line in urllib.request.urlopen(sys.argv[1]):
    if line.startswith(b"data:"):
        print(json.loads(line[5:])["type"], flush=True)"""


@contextlib.contextmanager
def watching(url: str) -> Iterator[None]:
    """Reads the event stream from another process while the block runs."""
    command = [sys.executable, "-c", _WATCHER, f"{url}/engine/events"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        assert watcher.stdout
        try:
            watcher.stdout.readline()
            yield
        finally:
            watcher.terminate()
        kinds = watcher.stdout.read().split()
    print(f"  {kinds.count('step')} step events, {kinds.count('snapshot')} new snapshots")
    time.sleep(_LAPSE_SECONDS)


def generated(url: str) -> int:
    """Returns the server's count of generated tokens."""
    with urllib.request.urlopen(f"{url}/metrics?format=json") as response:
        return int(json.load(response)["total_tokens_generated"])


def main() -> None:
    _, flags = make_parser(__doc__).parse_known_args()
    folder, rng = ModelSource(DEFAULT_MODEL).folder(), random.Random(0)
    prompts = Prompts(Tokenizer.from_file(str(folder / "tokenizer.json")))
    speeds: dict[bool, list[float]] = {False: [], True: []}
    with serving([*OCTAVO, "--disable-speculation", *flags]) as (url, _):
        measure_url(url, DEFAULT_MODEL, [prompts.sample_load(WARM_UP, rng)])
        before, asked = generated(url), 0
        for turn in range(_ROUNDS):
            for watched in (False, True)[:: -1 if turn % 2 else 1]:
                load = prompts.sample_load(WORKLOADS["chat"], rng)
                asked += sum(request.max_tokens for request in load.requests)
                with watching(url) if watched else contextlib.nullcontext():
                    (result,) = measure_url(url, DEFAULT_MODEL, [load])
                speeds[watched].append(result.tokens_per_second)
                print(f"{'watched' if watched else 'alone'}: {speeds[watched][-1]:.0f}", flush=True)
        counted = generated(url) - before
    without, with_one = map(statistics.median, speeds.values())
    print(
        f"{with_one:.0f} tokens/s with a watcher, {without:.0f} without: {with_one / without:.1%}"
    )
    print(f"{asked} tokens were asked for, and the metrics count {counted}")


if __name__ == "__main__":
    main()
