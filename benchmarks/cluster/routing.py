"""Measures the prefix cache hit rate of cache-aware and of round-robin routing.

python -m benchmarks.cluster.routing [--generators 2] [--policies cache_aware round_robin]

Multi-turn chats go through two ingresses to the generators.
"""

import random
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.common.arguments import make_parser
from octavo.config.settings import Settings
from tests.support.cluster import cluster
from tests.support.streams import Answer
from tests.support.waiting import until

_AT_ONCE, _MIN_CHATS, _TURNS = 4, 24, 5  # the first is for each generator
_SYSTEM = "You are a careful assistant who explains each step in plain words. " * 6
_WORDS = "river stone market engine garden letter window silver winter bridge forest signal".split()  # noqa: SIM905


def chat(url: str, seed: int, turns: int, fields: Mapping[str, Any]) -> list[Answer]:
    """Holds one seeded multi-turn chat, and returns its answers."""
    rng, answers = random.Random(seed), []
    messages = [{"role": "system", "content": _SYSTEM}]
    for _ in range(turns):
        words = " ".join(rng.choices(_WORDS, k=rng.randint(20, 120)))
        messages = [*messages, {"role": "user", "content": f"Write a story with: {words}"}]
        body = {"messages": messages, "seed": seed, "max_tokens": rng.randint(24, 64), **fields}
        answers.append(Answer(body).read(url))
        if answers[-1].error:
            raise RuntimeError(answers[-1].error)
        messages = [*messages, {"role": "assistant", "content": answers[-1].text}]
    return answers


def reused(chats: list[list[Answer]]) -> float:
    """Returns the prefix cache hit rate, as a share of the tokens that could have been reused.

    A turn could reuse all tokens of the turn before, its answer's too.
    """
    reusable = sum(answer.usage["total_tokens"] for each in chats for answer in each[:-1])
    details = (answer.usage["prompt_tokens_details"] for each in chats for answer in each[1:])
    return float(sum(detail["cached_tokens"] for detail in details) / reusable)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--generators", type=int, default=2)
    parser.add_argument("--policies", nargs="+", default=["cache_aware", "round_robin"])
    options = parser.parse_args()
    at_once = _AT_ONCE * options.generators
    seeds = range(max(_MIN_CHATS, at_once))
    args = {"model": options.model, "threads": 1, "min_replicas": options.generators}
    args |= {"num_blocks": 2048}
    with cluster(2, gpus=-(-options.generators // 2)) as nodes, ThreadPoolExecutor(at_once) as pool:
        for policy in options.policies:
            nodes.deploy(**args, ingress_replicas=2, routing_policy=policy)
            until(nodes.settled)
            start = time.monotonic()
            chats = list(pool.map(lambda seed: chat(nodes.url, seed, _TURNS, {}), seeds))
            seconds = time.monotonic() - start
            first = statistics.mean(a.arrivals[0] - a.sent for each in chats for a in each[1:])
            split = [stats.admitted for stats in nodes.stats().values()]
            print(f"{policy}: {reused(chats):.1%} of the reusable tokens came from the cache")
            print(f"  {seconds:.0f} s; later turns' first token {first:.2f} s; requests {split}")
            nodes.shut_down()


if __name__ == "__main__":
    main()
