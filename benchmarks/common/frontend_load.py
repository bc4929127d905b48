"""Keeps streamed chats going against a server, and reads the CPU time of its front end."""

import asyncio
import contextlib
import math
import random
import time
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil

# What each stage's process has in its title.
STAGES = {
    "Proxy": "ProxyActor",
    "Ingress": ":Ingress",
    "Tokenizer": ":Tokenizer",
    "Detokenizer": ":Detokenizer",
    "Routing table": "RoutingTableActor",
}
_WORDS = ["the", "of", "and", "to", "in", "is", "that", "for", "with", "as", "on", "are"]


class Load(NamedTuple):
    streams: int
    prompt_words: int  # each is one token
    answer_tokens: int  # on average


class Measurement(NamedTuple):
    """What happened in each second of a load."""

    requests: float
    chunks: float
    tokens: float
    cpu: Any  # an array of CPU seconds, one for each of `STAGES`


class FrontEnd:
    """The processes of `STAGES` under one server's process, and the server's URL."""

    def __init__(self, url: str, server: psutil.Process) -> None:
        self._url, self._server, self._random = url, server, random.Random(0)

    def measure(self, load: Load, seconds: float, warm_up: float = 3) -> Measurement:
        """Runs a load, and measures the `seconds` after its warm-up. It may have no streams."""
        return asyncio.run(self._measure(load, seconds, warm_up))

    async def _measure(self, load: Load, seconds: float, warm_up: float) -> Measurement:
        rng, pids, counts = self._random, self._pids(), np.zeros(3)
        start = time.monotonic() + warm_up
        end = start + seconds

        async def stream(session: aiohttp.ClientSession) -> None:
            await asyncio.sleep(rng.uniform(0, warm_up * 0.9))
            while (sent := time.monotonic()) < end:
                text = " ".join(rng.choices(_WORDS, k=load.prompt_words))
                tokens = rng.randint(load.answer_tokens // 2, load.answer_tokens * 3 // 2)
                body = {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}
                body |= {"stream": True, "ignore_eos": True}
                async with session.post("/v1/chat/completions", json=body) as response:
                    response.raise_for_status()
                    events = await response.read()
                if not events.endswith(b"data: [DONE]\n\n"):
                    raise RuntimeError(f"a stream failed: {events[-300:]!r}")
                # A request counts by the share of its time that lies in the measured period.
                done = time.monotonic()
                share = max(0, min(done, end) - max(sent, start)) / (done - sent)
                counts[:] += share * np.array([1, events.count(b"data: {"), tokens])

        async def cpu_at(moment: float) -> Any:
            await asyncio.sleep(moment - time.monotonic())
            return np.array([sum(map(_cpu_seconds, stage)) for stage in pids])

        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self._url, connector=connector) as session:
            streams = (stream(session) for _ in range(load.streams))
            before, after, *_ = await asyncio.gather(cpu_at(start), cpu_at(end), *streams)
        requests, chunks, tokens = counts / seconds
        return Measurement(requests, chunks, tokens, (after - before) / seconds)

    def _pids(self) -> list[list[int]]:
        titles = {}
        for process in self._server.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                titles[process.pid] = "".join(process.cmdline()[:1])
        return [[pid for pid in titles if part in titles[pid]] for part in STAGES.values()]


def _cpu_seconds(pid: int) -> float:
    """Reads a process's CPU clock on Linux. psutil's figures come in steps of 10 ms."""
    try:
        return time.clock_gettime(~pid << 3 | 2)
    except OSError:  # the autoscaler has removed it
        return math.nan
