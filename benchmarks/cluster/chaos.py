"""Kills replicas and nodes under 16 streams, redeploys, and compares each text with a calm run's.

python -m benchmarks.cluster.chaos [--kills 20] [--disaggregated] [--tensor-parallel-size 2]
    [--silently]
"""

import argparse
import contextlib
import itertools
import json
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from octavo.config.settings import Settings
from tests.support.cluster import Cluster, cluster, kill_tree
from tests.support.streams import Answer, Traffic
from tests.support.waiting import until

STREAMS = 16
_TEXT_STAGES = "Tokenizer", "Detokenizer"
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9, "presence_penalty": 0.5},
    {"stop": [", and then", "e. The"], "min_tokens": 40},
    {"guided_regex": "(日本語|🙂|[a-f]{1,3} ){500}", "ignore_eos": False},
]


def body_of(number: int, tokens: int = 150) -> dict[str, Any]:
    """Of 32 requests. Some are cut inside a grammar, a stop string or a character."""
    seed = number % 32
    prompt = f"Story {seed}:" + " once upon a time" * (8 + seed)
    plain = {"prompt": prompt, "seed": seed, "max_tokens": tokens + 3 * seed, "ignore_eos": True}
    return plain | _KINDS[seed % len(_KINDS)]


class Chaos:
    def __init__(self, nodes: Cluster, traffic: Traffic, silently: bool = False) -> None:
        self._nodes, self._traffic, self._silently = nodes, traffic, silently
        self._random = random.Random(0)

    def strike(self, victim: str) -> float:
        """`victim` is a deployment, `rank` or `node`. Gives the seconds until all streams moved."""
        nodes, traffic = self._nodes, self._traffic
        now = time.monotonic()
        until(lambda: traffic.flowing_since(now) >= len(traffic.open()) / 2)
        process = self._pick(victim)
        if victim in (*_TEXT_STAGES, "Prefill"):  # their calls are short, so one must be caught
            process.suspend()
            for number in range(4):
                body = body_of(number, 40) | {"prompt": f"{self._random.random()} " * 9}
                traffic.answers.append(extra := Answer(body))
                threading.Thread(target=extra.read, args=[nodes.url], daemon=True).start()
            time.sleep(0.5)
        struck, caught = time.monotonic(), traffic.open()
        family = [process, *process.children(recursive=True)]
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                (member.suspend if self._silently and victim == "node" else member.kill)()
        until(lambda: all(_moved(answer, struck + 0.3) for answer in caught))
        seconds = time.monotonic() - struck
        until(lambda: not self._serves(family))
        kill_tree(process)
        return seconds

    def redeploy(self, deploy: Callable[[], None]) -> int:
        """Gives the number of replicas that were replaced."""
        old = self._nodes.titled("ray::ServeReplica")
        deploy()
        until(lambda: all(map(_gone, old)), 900)
        until(self._nodes.settled)
        return len(old)

    def _pick(self, victim: str) -> psutil.Process:
        if victim in ("node", "rank"):
            raylet = self._pick("Generator").parent()
            assert raylet in self._nodes.workers()
            ranks = (p for p in self._nodes.titled("ray::Rank") if p.parent() == raylet)
            return raylet if victim == "node" else next(ranks)
        replicas = self._nodes.replicas(victim)
        if victim in (*_TEXT_STAGES, "Prefill"):
            return self._random.choice(list(replicas.values()))
        stats = self._nodes.stats(victim)
        return replicas[max(stats, key=lambda name: stats[name].running)]

    def _serves(self, processes: list[psutil.Process]) -> bool:
        """Whether Serve has yet to notice."""
        stages = self._nodes.status()["deployments"].values()
        listed = {
            r["pid"] for stage in stages for r in stage["replicas"] if r["state"] == "RUNNING"
        }
        stale = any(not psutil.pid_exists(pid) for pid in listed)
        return stale or bool(listed & {process.pid for process in processes})


def _moved(answer: Answer, moment: float) -> bool:
    return bool(answer.finish_reason or answer.error or answer.arrivals[-1:] > [moment])


def _gone(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def differing(url: str, answers: Iterable[Answer]) -> list[Answer]:
    """Those whose text or length is not what the server gives when it is left alone."""
    answers = list(answers)
    bodies = {json.dumps(answer.body): answer.body for answer in answers}
    with ThreadPoolExecutor(STREAMS) as pool:
        calm = dict(
            zip(bodies, pool.map(lambda b: Answer(b).read(url), bodies.values()), strict=True)
        )

    def essence(answer: Answer) -> tuple[object, ...]:
        return answer.text, answer.finish_reason, answer.usage.get("completion_tokens")

    return [a for a in answers if a.error or essence(a) != essence(calm[json.dumps(a.body)])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--disaggregated", action="store_true")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--silently", action="store_true", help="freeze a node, not kill it")
    options = parser.parse_args()
    ranks = options.tensor_parallel_size
    args = {"model": options.model, "threads": 1, "tensor_parallel_size": ranks}
    args |= {"max_model_len": 1024, "num_blocks": 1024, "ingress_replicas": 1}
    args |= {"prefill_replicas": 1} if options.disaggregated else {"min_replicas": 2}
    pools = ["Generator", "Prefill"] if options.disaggregated else ["Generator"]
    victims = [*pools, *["rank"] * (ranks > 1), "node", *_TEXT_STAGES]
    with cluster(workers=2, gpus=ranks) as nodes:
        nodes.deploy(**args)
        until(nodes.settled)
        with Traffic(nodes.url, STREAMS, body_of) as traffic:
            chaos = Chaos(nodes, traffic, options.silently)
            for victim in itertools.islice(itertools.cycle(victims), options.kills):
                until(nodes.settled)
                seconds = chaos.strike(victim)
                print(f"{victim:<12} every stream went on within {seconds:5.1f} s", flush=True)
            until(nodes.settled)
            replaced = chaos.redeploy(lambda: nodes.deploy(**args, batch_wait_ms=4))
            print(f"redeploy     {replaced} replicas replaced")
        until(lambda: not traffic.open())
        wrong = differing(nodes.url, traffic.answers)
    print(f"{len(traffic.answers)} streams, {len(traffic.errors())} lost, {len(wrong)} differ")
    sys.exit("\n".join(str(answer.error or answer.body) for answer in wrong) or None)


if __name__ == "__main__":
    main()
