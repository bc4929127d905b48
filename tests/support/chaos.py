"""Kills parts of a live cluster under traffic, and checks that no answer changes."""

import contextlib
import json
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from tests.support.cluster import Cluster, kill_tree
from tests.support.streams import Answer, Traffic
from tests.support.waiting import until

STREAMS = 16
_SHORT_CALLS = "Tokenizer", "Detokenizer", "Prefill"  # deployments that are idle most of the time
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_p": 0.9, "presence_penalty": 0.5},
    {"stop": [", and then", "e. The"], "min_tokens": 40},
    {"guided_regex": "(日本語|🙂|[a-f]{1,3} ){500}", "ignore_eos": False},
]


def chaos_request(number: int, tokens: int = 150) -> dict[str, Any]:
    """Returns one of 32 seeded completion requests: greedy, sampled, with stop strings or a regex.

    A failover can therefore come in the middle of a grammar, a stop string or a character.
    """
    seed = number % 32
    prompt = f"Story {seed}:" + " once upon a time" * (8 + seed)
    plain = {"prompt": prompt, "seed": seed, "max_tokens": tokens + 3 * seed, "ignore_eos": True}
    return plain | _KINDS[seed % len(_KINDS)]


class Chaos:
    """Injects faults into a cluster. With `silently`, a node is frozen and not killed."""

    def __init__(self, nodes: Cluster, traffic: Traffic, silently: bool = False) -> None:
        self._nodes, self._traffic, self._silently = nodes, traffic, silently
        self._random = random.Random(0)

    def kill(self, victim: str) -> float:
        """Kills a busy `victim`, and returns the seconds until every open stream has continued.

        `victim` is the name of a deployment, "rank" or "node".
        """
        nodes, traffic = self._nodes, self._traffic
        now = time.monotonic()
        until(lambda: traffic.flowing_since(now) >= len(traffic.open()) / 2)
        process = self._pick(victim)
        if victim in _SHORT_CALLS:  # freeze it and send requests, so that it dies inside a call
            process.suspend()
            for number in range(4):
                body = chaos_request(number, 40) | {"prompt": f"{self._random.random()} " * 9}
                traffic.answers.append(extra := Answer(body))
                threading.Thread(target=extra.read, args=[nodes.url], daemon=True).start()
            time.sleep(0.5)
        killed_at, caught = time.monotonic(), traffic.open()
        tree = [process, *process.children(recursive=True)]
        for member in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                (member.suspend if self._silently and victim == "node" else member.kill)()
        until(lambda: all(_continued(answer, killed_at + 0.3) for answer in caught))
        seconds = time.monotonic() - killed_at
        until(lambda: not self._serves(tree))
        kill_tree(process)
        return seconds

    def redeploy(self, deploy: Callable[[], None]) -> int:
        """Calls `deploy`, waits until every replica is replaced, and returns their number."""
        old = self._nodes.titled("ray::ServeReplica")
        deploy()
        until(lambda: all(map(_gone, old)), 900)
        until(self._nodes.settled)
        return len(old)

    def _pick(self, victim: str) -> psutil.Process:
        """Returns the process to kill. Among generators it picks the busiest."""
        if victim in ("node", "rank"):
            raylet = self._pick("Generator").parent()
            assert raylet in self._nodes.workers()
            ranks = (
                p for p in self._nodes.titled("ray::TensorParallelWorker") if p.parent() == raylet
            )
            return raylet if victim == "node" else next(ranks)
        replicas = self._nodes.replicas(victim)
        if victim in _SHORT_CALLS:
            return self._random.choice(list(replicas.values()))
        stats = self._nodes.stats(victim)
        return replicas[max(stats, key=lambda name: stats[name].running)]

    def _serves(self, processes: list[psutil.Process]) -> bool:
        """Whether Serve still lists one of these processes, or a dead one, as a running replica."""
        stages = self._nodes.status()["deployments"].values()
        listed = {
            r["pid"] for stage in stages for r in stage["replicas"] if r["state"] == "RUNNING"
        }
        stale = any(not psutil.pid_exists(pid) for pid in listed)
        return stale or bool(listed & {process.pid for process in processes})


def _continued(answer: Answer, moment: float) -> bool:
    return bool(answer.finish_reason or answer.error or answer.arrivals[-1:] > [moment])


def _gone(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def changed_answers(url: str, answers: Iterable[Answer]) -> list[Answer]:
    """Returns the answers that failed, or that differ from an undisturbed run of their request."""
    answers = list(answers)
    bodies = {json.dumps(answer.body): answer.body for answer in answers}
    with ThreadPoolExecutor(STREAMS) as pool:
        undisturbed = dict(
            zip(bodies, pool.map(lambda b: Answer(b).read(url), bodies.values()), strict=True)
        )

    def outcome(answer: Answer) -> tuple[object, ...]:
        return answer.text, answer.finish_reason, answer.usage.get("completion_tokens")

    return [a for a in answers if a.error or outcome(a) != outcome(undisturbed[json.dumps(a.body)])]
