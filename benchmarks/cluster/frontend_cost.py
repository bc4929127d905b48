"""Measures the front end's CPU cost, and estimates the replicas that 100 GPUs would need.

python -m benchmarks.cluster.frontend_cost

The front end is the proxy, the ingress, the tokenizer and the detokenizer. A very small random
model stands in for a GPU. Each process's CPU time, less its idle rate, is fitted over several loads
to a cost for each request, prompt token, tick, chunk and token. A tick is one message on a
generator's output stream, with the call to the detokenizer that it causes.
"""

import asyncio
import itertools
import json
import math
import random
import shutil
import tempfile
import time
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, serving
from octavo.config.settings import Settings
from octavo.models.loader.source import TOKENIZER_FILES

_STAGES = {"Proxy": "ProxyActor", "Ingress": ":Ingress", "Tokenizer": ":Tokenizer"}
_STAGES |= {"Detokenizer": ":Detokenizer"}
_UNITS = "request", "prompt token", "tick", "chunk", "token"
# Streams, words in a prompt, tokens in an answer.
_LOADS = [(1, 50, 4000), (8, 50, 4000), (32, 50, 1500), (128, 50, 600), (4, 50, 8), (4, 1500, 8)]
_CHAT = 128, 1000, 300
_SECONDS, _BUSY = 10, 0.7
_GPU_TOKENS, _GPU_STREAMS = 10_000, 128  # assumed of each GPU replica


def _save_model(folder: Path, tokenizer: Path) -> None:
    """Saves a one-layer random Llama, which is fast enough to stand in for a GPU."""
    for file in (file for pattern in TOKENIZER_FILES for file in tokenizer.glob(pattern)):
        shutil.copy(file, folder)
    vocabulary, size = 2048, 32
    config = {"model_type": "llama", "vocab_size": vocabulary, "num_hidden_layers": 1}
    config |= {"hidden_size": size, "intermediate_size": size, "num_attention_heads": 1}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    layer, torch_seed = "model.layers.0", torch.Generator().manual_seed(0)
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
        ["model.embed_tokens", "lm_head"], (vocabulary, size)
    )
    shapes |= {f"{layer}.self_attn.{name}_proj": (size, size) for name in "qkvo"}
    shapes |= {f"{layer}.mlp.{name}_proj": (size, size) for name in ("gate", "up", "down")}
    shapes |= {f"{layer}.{name}_layernorm": (size,) for name in ("input", "post_attention")}
    shapes |= {"model.norm": (size,)}
    weights = {f"{n}.weight": 0.2 * torch.randn(s, generator=torch_seed) for n, s in shapes.items()}
    save_file(weights, folder / "model.safetensors")


async def _drive(url: str, streams: int, words: int, tokens: int) -> list[float]:
    """Sends one load. Returns its counts of requests, prompt tokens, chunks and output tokens."""
    counts, end, rng = np.zeros(4), time.monotonic() + _SECONDS, random.Random(0)
    common = ["the", "of", "and", "to", "in", "is", "that", "for", "with", "as", "on", "are"]

    async def stream(session: aiohttp.ClientSession) -> None:
        while time.monotonic() < end:
            body = {"prompt": " " + " ".join(rng.choices(common, k=words)), "stream": True}
            length = rng.randint(tokens // 2, tokens * 3 // 2)
            fields = {"max_tokens": length, "ignore_eos": True}
            async with session.post(f"{url}/v1/completions", json=body | fields) as response:
                response.raise_for_status()
                chunks = (await response.read()).count(b"data: {")
            counts[:] += 1, words, chunks, length

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(stream(session) for _ in range(streams)))
    return list(counts)


def _measure(folder: Path, interval_ms: int, loads: list[Any]) -> list[tuple[Any, Any, float]]:
    """Returns, for each load, its counts of `_UNITS`, each stage's CPU time and the wall time."""
    flags = f"--threads 1 --stream-interval-ms {interval_ms} --max-queued-tokens 9999999".split()
    with serving([*OCTAVO, str(folder), "--disable-speculation", *flags]) as (url, pid):
        processes = psutil.Process(pid).children(recursive=True)
        stages = [
            next(p for p in processes if t in "".join(p.cmdline()[:1])) for t in _STAGES.values()
        ]

        def clocks() -> Any:
            return np.array([*(sum(p.cpu_times()[:2]) for p in stages), time.monotonic()])

        asyncio.run(_drive(url, 4, 50, 50))
        before = clocks()
        time.sleep(_SECONDS)
        idle, points = clocks() - before, []
        for load in loads:
            before = clocks()
            requests, prompt, chunks, tokens = asyncio.run(_drive(url, *load))
            spent = clocks() - before
            seconds = spent[-1]
            ticks = min(chunks - 2 * requests, seconds * 1e3 / interval_ms)
            units = [requests, prompt, max(ticks, 0), chunks, tokens]
            points.append((np.array(units), (spent - idle * seconds / idle[-1])[:-1], seconds))
    return points


def _fit(units: Any, seconds: Any) -> Any:
    """Fits a cost to each unit by non-negative least squares, trying each subset of the units."""
    best = math.inf, np.zeros(len(_UNITS))
    for kept in itertools.product([0.0, 1.0], repeat=len(_UNITS)):
        costs = np.linalg.lstsq(units * kept, seconds, rcond=None)[0] * kept
        if costs.min() >= 0 and (error := np.square(units @ costs - seconds).sum()) < best[0]:
            best = error, costs
    return best[1]


def _needs(costs: dict[str, Any], gpus: int, cell: int, interval_ms: int) -> dict[str, int]:
    """Returns each stage's replicas, if every `cell` GPUs have ingresses of their own."""
    _, prompt, answer = _CHAT
    tokens, streams, ticks = cell * _GPU_TOKENS, cell * _GPU_STREAMS, 1e3 / interval_ms
    requests = tokens / answer

    def load(stage: str, ingresses: int) -> float:
        pairs = cell * ingresses
        output_streams = pairs * (1 - (1 - 1 / pairs) ** streams)  # those that hold a stream
        units = [
            requests,
            requests * prompt,
            output_streams * ticks,
            streams * ticks + 2 * requests,
            tokens,
        ]
        return float(costs[stage] @ units) / _BUSY

    ingresses = next(count for count in itertools.count(1) if load("Ingress", count) <= count)
    return {stage: math.ceil(load(stage, ingresses)) * gpus // cell for stage in costs}


def main() -> None:
    make_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        _save_model(Path(folder), Settings().source.folder())
        *points, chat = _measure(Path(folder), 50, [*_LOADS, _CHAT])
        points += _measure(Path(folder), 200, _LOADS)
    units, spent = (np.array([point[column] for point in points]) for column in (0, 1))
    costs = {stage: _fit(units, spent[:, index]) for index, stage in enumerate(_STAGES)}
    print(f"{'CPU µs for each':<16}" + "".join(f"{unit:>14}" for unit in _UNITS))
    for stage, cost in costs.items():
        print(f"{stage:<16}" + "".join(f"{1e6 * each:14.1f}" for each in cost))
    done, cpu, seconds = chat
    print(
        f"\nA load that the fit has not seen, {_CHAT}: {done[-1] / seconds:.0f} tokens/s,", end=" "
    )
    print(f"{done[-1] / done[-2]:.1f} in a chunk. Tokens for each CPU second, measured and fitted:")
    for index, (stage, cost) in enumerate(costs.items()):
        print(f"{stage:<16}{done[-1] / cpu[index]:14.0f}{done[-1] / (cost @ done):14.0f}")
    print(f"\nReplicas for 100 GPUs, each {_BUSY:.0%} busy:")
    for cell, interval in itertools.product((100, 10, 2), (50, 200)):
        print(f"cells of {cell:3} GPUs, {interval:3} ms: {_needs(costs, 100, cell, interval)}")


if __name__ == "__main__":
    main()
