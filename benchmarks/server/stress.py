"""Stress-tests a server with many streams, a very long prompt, and many cancelled requests.

python -m benchmarks.server.stress [streams] [prompt] [requests]
"""

import asyncio
import contextlib
import json
import random
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import replace

import aiohttp
import psutil

from benchmarks.common import random_model
from benchmarks.common.arguments import run_parts
from benchmarks.common.servers import OCTAVO, measure_url, post, serving, stream_beside
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS, random_text, sample_load
from octavo.models.loader.source import DEFAULT_MODEL
from tests.support.waiting import until

_LONG_PROMPT, _ROUNDS, _EACH_ROUND = 32_000, 8, 2000
# Parts of the titles of the processes whose memory is reported.
_PARTS = "ProxyActor", ":Ingress", ":Tokenizer", ":Generator", ":Detokenizer", "LedgerActor"


@contextlib.contextmanager
def small_model(*flags: str) -> Iterator[tuple[str, int]]:
    """Serves a tiny random model with a long context. Yields its URL and process id."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 65536}
    with tempfile.TemporaryDirectory() as folder:
        random_model.save(folder, random_model.SHAPES["SmolLM2-135M"] | sizes)
        with serving([*OCTAVO, folder, *flags]) as running:
            yield running


def streams() -> None:
    """Reports throughput at 160 streams, and at 16 before and after."""
    rng, few = random.Random(0), WORKLOADS["chat"]
    workloads = WARM_UP, few, replace(few, streams=160, requests=320), few
    with serving([*OCTAVO, "--disable-speculation"]) as (url, _):
        results = measure_url(url, DEFAULT_MODEL, [sample_load(each, rng) for each in workloads])
    for workload, result in zip(workloads[1:], results[1:], strict=True):
        print(f"{workload.streams} streams: {result.tokens_per_second:.0f} tokens/s", flush=True)


def prompt() -> None:
    """Reports how long a very long prompt takes, and how long it stalls another stream."""
    with small_model() as (url, _), stream_beside(url) as longest_gap:
        alone, began = longest_gap(), time.perf_counter()
        body = {"prompt": random_text(_LONG_PROMPT, random.Random(0)), "max_tokens": 8}
        usage = post(f"{url}/v1/completions", body)["usage"]
        print(f"{usage['prompt_tokens']} tokens in {time.perf_counter() - began:.1f} s;", end=" ")
        print(f"a stream's longest gap was {longest_gap():.0f} ms, and {alone:.0f} ms before")


async def _round(url: str, rng: random.Random) -> None:
    """Sends one round of requests. Every fifth is cancelled, half of those before any token."""
    numbers = iter(range(_EACH_ROUND))

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            leaves = not number % 5
            body = {"prompt": random_text(rng.randint(8, 100), rng), "stream": True}
            fields = {"max_tokens": 5000 if leaves else 8, "ignore_eos": True}
            with contextlib.suppress(TimeoutError):
                async with (
                    asyncio.timeout(None if number % 10 else rng.uniform(0.005, 0.1)),
                    session.post(f"{url}/v1/completions", json=body | fields) as response,
                ):
                    response.raise_for_status()
                    if leaves:
                        await response.content.readline()
                        response.close()
                    elif b"[DONE]" not in await response.read():
                        raise RuntimeError("a stream broke off")

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(32)))


def requests() -> None:
    """Reports memory and KV blocks after each round of requests, to show any leak."""
    rng = random.Random(0)
    with small_model("--num-blocks", "2048") as (url, pid):

        def blocks() -> dict[str, int]:
            with urllib.request.urlopen(f"{url}/engine/snapshot") as response:
                return dict(json.load(response)["generators"][0]["blocks"])

        for done in range(1, _ROUNDS + 1):
            asyncio.run(_round(url, rng))
            until(lambda: not (now := blocks())["used"] + now["shared"], 10)
            processes = psutil.Process(pid).children(recursive=True)
            sizes = {
                part.strip(":"): process.memory_info().rss >> 20
                for part in _PARTS
                for process in processes
                if part in "".join(process.cmdline()[:1])
            }
            print(f"after {done * _EACH_ROUND}: MiB {sizes}, blocks {blocks()}", flush=True)


if __name__ == "__main__":
    run_parts(__doc__, {"streams": streams, "prompt": prompt, "requests": requests})
