"""Measures whether the host keeps up with a GPU, over a fake device whose step takes 4 ms.

python -m benchmarks.server.gpu_host [engine] [idle]

engine: the engine's CPU time for a decode step. idle: the device's idle time under a real generator
replica, first with its output received and discarded, and then through HTTP, where the front end
shares this machine's cores.
"""

import asyncio
import contextlib
import itertools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING

import aiohttp
import psutil

from benchmarks.common import random_model
from benchmarks.common.arguments import run_parts
from deployments import local_cluster
from octavo.config.served_model import resolve
from octavo.config.settings import Settings
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Ack, Request
from tests.support.engines import ROOT
from tests.support.waiting import free_port

if TYPE_CHECKING:
    from deployments.replica_pool import ReplicaPool

_VOCABULARY = 49152
# The 8B shape's heads and context, which are all that the host's work depends on.
_SHAPE = {
    "model_type": "llama",
    "vocab_size": _VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
}
_PROMPT, _ANSWERS, _BLOCKS = 512, (200, 600), 30_000
_STREAMS, _WARM_UP_SECONDS, _SECONDS = 128, 5, 20

Send = Callable[[list[int], int], Awaitable[None]]  # runs one request: a prompt and its max_tokens


@contextlib.contextmanager
def _settings() -> Iterator[Settings]:
    with tempfile.TemporaryDirectory() as folder:
        random_model.save(folder, _SHAPE)
        yield Settings(model=folder, num_blocks=_BLOCKS)


def _prompt(rng: random.Random) -> list[int]:
    return [int(rng.paretovariate(0.2)) % _VOCABULARY for _ in range(_PROMPT)]


def engine() -> None:
    from octavo.engine.startup.build import load_engine
    from tests.support.timed_device import install

    print("| streams | the engine's CPU time for a decode step, ms |\n|--:|--:|")
    with _settings() as settings:
        config, _ = install(settings.engine_config(source=resolve(settings).source), 0)
        running, rng = load_engine(config), random.Random(0)
    for streams in 1, 64, 128, 256:
        names = [f"{streams}-{index}" for index in range(streams)]
        for seed, name in enumerate(names):
            sampling = SamplingParams(10**4, 0.7, 0.9, seed=seed)
            running.add(Request(name, _prompt(rng), sampling))
        rounds = []
        for _ in range(8):  # the first has the prompts
            start = time.thread_time()
            for _ in range(96):
                running.step()
            rounds.append((time.thread_time() - start) / 96)
        print(f"| {streams} | {1e3 * statistics.median(rounds[1:]):.2f} |", flush=True)
        for name in names:
            running.abort(name)


def _to_replica(pool: "ReplicaPool") -> Send:
    """Returns a client that calls the generator as an ingress does, and discards its tokens."""
    names, calls = map(str, itertools.count()), set()
    ends: dict[str, asyncio.Future[None]] = {}

    async def receive(request: Request) -> None:
        async for message in pool.generate({}, [request]):
            if isinstance(message, Ack):
                if message.refusal:
                    ends.pop(request.id).set_exception(message.refusal)
                continue
            for output in message:
                if output.finish_reason:
                    ends.pop(output.id).set_result(None)

    async def send(prompt: list[int], tokens: int) -> None:
        request = Request(next(names), prompt, SamplingParams(tokens, 0.7, 0.9))
        ends[request.id] = end = asyncio.get_running_loop().create_future()
        calls.add(call := asyncio.create_task(receive(request)))
        call.add_done_callback(calls.discard)
        await end

    return send


def _to_server(session: aiohttp.ClientSession) -> Send:
    async def send(prompt: list[int], tokens: int) -> None:
        body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "ignore_eos": True}
        async with session.post("/v1/completions", json=body) as response:
            response.raise_for_status()
            await response.read()

    return send


async def _measure(name: str, send: Send, pool: "ReplicaPool") -> None:
    """Keeps the streams full, and prints the device's idle time after a warm-up."""
    rng, tokens = random.Random(0), 0
    prompts = [_prompt(rng) for _ in range(64)]
    end = time.monotonic() + _WARM_UP_SECONDS + _SECONDS + 1

    async def stream() -> None:
        nonlocal tokens
        while time.monotonic() < end:
            length = rng.randint(*_ANSWERS)
            # A first token of its own keeps the prompt out of the prefix cache.
            await send([rng.randrange(_VOCABULARY), *rng.choice(prompts)[1:]], length)
            tokens += length

    async def counts_after(seconds: float) -> tuple[float, float, int]:
        await asyncio.sleep(seconds)
        ((_, (now, busy)),) = await pool.call_each(10, "device_seconds")
        return now, busy, tokens

    streams = asyncio.gather(*(stream() for _ in range(_STREAMS)))
    before, _ = await counts_after(_WARM_UP_SECONDS), psutil.cpu_percent()
    after, cpu = await counts_after(_SECONDS), psutil.cpu_percent()
    await streams
    seconds, busy, done = (last - first for first, last in zip(before, after, strict=True))
    print(f"| {name} | {1 - busy / seconds:.1%} | {done / seconds:.0f} | {cpu:.0f}% |", flush=True)


def idle() -> None:
    # Ray reads these as it is imported, and its workers import the timed device from the checkout.
    os.environ |= local_cluster.RAY_DEFAULTS | {"RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
    os.environ["PYTHONPATH"] = str(ROOT)
    from ray import serve

    from deployments import app
    from deployments.handles.health import describe
    from deployments.replica_pool import PoolHandle, ReplicaPool
    from tests.support.timed_device import TimedGenerator

    async def measure_both(settings: Settings, url: str) -> None:
        handle = serve.get_deployment_handle("Generator", "octavo")
        pool = ReplicaPool(PoolHandle("Generator", settings.pools[0], handle))
        await describe(pool)  # Serve makes its router at the first call
        print(
            f"| load of {_STREAMS} streams | the device idles | tokens/s | CPU |\n|---|--:|--:|--:|"
        )
        await _measure("on a generator replica", _to_replica(pool), pool)
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            await _measure("through HTTP", _to_server(session), pool)

    vars(app)["Generator"], port = TimedGenerator, free_port()
    with _settings() as settings:
        models = [resolve(settings)]
        with local_cluster.serving(settings, models, [], "127.0.0.1", port, lambda *_: None):
            asyncio.run(measure_both(settings, f"http://127.0.0.1:{port}"))
            serve.shutdown()  # this process has a router, which must not outlive the cluster


if __name__ == "__main__":
    run_parts(__doc__, {"engine": engine, "idle": idle})
