"""Measures inter-token latency and TTFT with and without disaggregated prefill.

python -m benchmarks.cluster.disaggregated_prefill

Two generators run as one pool, then as a prefill and a decode pool, while long prompts arrive.
"""

import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.common.arguments import make_parser
from octavo.config.settings import Settings
from tests.support.cluster import Cluster, cluster
from tests.support.streams import Answer
from tests.support.waiting import until

_STREAMS, _STREAM_TOKENS = 8, 600
_LONG_PROMPTS, _LONG_TOKENS, _SECONDS_APART = 6, 1500, 6
_SHAPES: dict[str, dict[str, Any]] = {
    "one pool": {"min_replicas": 2},
    "two pools": {"prefill_replicas": 1, "decode_replicas": 1},
}


def _body(seed: int, prompt: int, tokens: int) -> dict[str, Any]:
    ids = random.Random(seed).choices(range(100, 20000), k=prompt)
    return {"prompt": ids, "seed": seed, "max_tokens": tokens, "ignore_eos": True}


def _run(nodes: Cluster, seed: int) -> tuple[list[Answer], list[Answer]]:
    """Sends long prompts while steady streams decode. Returns the answers of both kinds."""
    steady = [Answer(_body(seed + index, 64, _STREAM_TOKENS)) for index in range(_STREAMS)]
    long: list[Answer] = []
    with ThreadPoolExecutor(_STREAMS + _LONG_PROMPTS) as pool:
        for answer in steady:
            pool.submit(answer.read, nodes.url)
        until(lambda: all(answer.arrivals or answer.error for answer in steady))
        for index in range(_LONG_PROMPTS):
            long.append(Answer(_body(seed + 50 + index, _LONG_TOKENS, 8)))
            pool.submit(long[-1].read, nodes.url)
            time.sleep(_SECONDS_APART)
    return steady, long


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--rounds", type=int, default=2)
    options, texts = parser.parse_args(), []
    with cluster(workers=2) as nodes:
        for name, shape in _SHAPES.items():
            nodes.deploy(model=options.model, threads=1, stream_interval_ms=0, **shape)
            until(nodes.settled)
            rounds = [_run(nodes, 100 * number) for number in range(options.rounds)]
            steady, long = (
                [a for part in parts for a in part] for parts in zip(*rounds, strict=True)
            )
            cuts = statistics.quantiles((gap for a in steady for gap in a.gaps), n=100)
            first = statistics.median(answer.arrivals[0] - answer.sent for answer in long)
            print(f"{name}: gaps of {1e3 * cuts[49]:.0f} ms (median), {1e3 * cuts[98]:.0f} (99th)")
            print(f"  a long prompt's first token after {first:.1f} s")
            if "decode_replicas" in shape:
                (stats,) = nodes.stats().values()
                print(f"  decode got {stats.received_blocks} blocks", end=" ")
                print(f"and computed {stats.prefilled_tokens} prompt tokens")
            texts.append([answer.error or answer.text for answer in steady + long])
            nodes.shut_down()
    equal = sum(one == two for one, two in zip(*texts, strict=True))
    print(f"{equal} of {len(texts[0])} texts are equal")
    sys.exit(equal != len(texts[0]))


if __name__ == "__main__":
    main()
