"""Measures the front end's CPU cost as generators are added, and estimates it for 100 GPUs.

python -m benchmarks.cluster.frontend_cost [cost] [hundred] [autoscaling]

The front end is the proxy, the ingress, the tokenizer, the detokenizer and the routing table. The
generators' model is a timer.

cost: each stage's CPU time for an output token, less its idle rate, with 1, 4 and 16 generators.
hundred: the same for an ingress that gets its tokens in as many messages as 96 generators send, and
the processes that 100 GPUs need at that cost.
autoscaling: how many ingresses and proxies run as the load rises and falls, with no setting.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from benchmarks.common.arguments import run_parts
from benchmarks.common.frontend_load import STAGES, FrontEnd, Load
from benchmarks.common.timer_graph import GPU_TOKENS, timer_cluster

_PROMPT, _ANSWER = 1000, 300
_STREAMS_EACH, _STREAMS_IN_ALL = 12, 192  # the second keeps one ingress busy
_SECONDS, _IDLE_SECONDS = 15, 6
_BUSY, _GPUS = 0.7, 100
_HEADER = f"| generators | streams | tokens/s | CPU µs a token | {' | '.join(STAGES)} |"


def _measure(generators: int, split: int, streams: set[int]) -> tuple[Any, Any]:
    """Prints a row for each load. Returns each stage's idle rate, and its last cost of a token."""
    with timer_cluster(generators, split, ingress_replicas=1) as nodes:
        front = FrontEnd(nodes.url, nodes.process)
        front.measure(Load(4 * generators, _PROMPT, 20), 1)  # makes the connections
        idle = front.measure(Load(0, 0, 0), _IDLE_SECONDS).cpu
        for count in sorted(streams):
            found = front.measure(Load(count, _PROMPT, _ANSWER), _SECONDS)
            costs = (found.cpu - idle) / found.tokens
            figures = " | ".join(f"{1e6 * figure:.1f}" for figure in (costs.sum(), *costs))
            print(
                f"| {generators * split} | {count} | {found.tokens:.0f} | {figures} |", flush=True
            )
    return idle, costs


def cost() -> None:
    print(_HEADER)
    for generators in 1, 4, 16:
        _measure(generators, 1, {_STREAMS_EACH * generators, _STREAMS_IN_ALL})


def hundred() -> None:
    print(_HEADER)
    idle, costs = _measure(16, 6, {_STREAMS_IN_ALL})
    needed = map(math.ceil, _GPUS * GPU_TOKENS * costs / (_BUSY - idle))
    processes = dict(zip(STAGES, needed, strict=True))
    print(f"{_GPUS} GPUs need {sum(processes.values())} processes, {_BUSY:.0%} busy: {processes}")


def autoscaling() -> None:
    """The head has room for one of each stage, so a second ingress needs a new node."""
    with timer_cluster(4, head_places=4, upscale_delay_s=3, downscale_delay_s=10) as nodes:
        front = FrontEnd(nodes.url, nodes.process)
        start, counts = time.monotonic(), (0, 0)
        with ThreadPoolExecutor(1) as pool:
            for streams, seconds in (32, 3), (768, 30), (32, 60):
                load = pool.submit(front.measure, Load(streams, 20, _ANSWER), seconds)
                while not wait([load], timeout=2).done:
                    now = len(nodes.replicas("Ingress")), len(nodes.titled(STAGES["Proxy"]))
                    if counts != (counts := now):
                        at = f"{time.monotonic() - start:.0f} s, {streams} streams"
                        print(f"{at}: {now[0]} ingresses, {now[1]} proxies", flush=True)
                load.result()  # raises if a request failed


if __name__ == "__main__":
    run_parts(__doc__, {"cost": cost, "hundred": hundred, "autoscaling": autoscaling})
