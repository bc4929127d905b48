"""Measures the CPU's peak bandwidth and arithmetic, and the share that each kernel reaches.

python -m benchmarks.cpu.roofline [--shapes NAME...] [--quantizations NAME...]
"""

import ctypes
import itertools
import math
import os
import subprocess
import tempfile
import time
import timeit
from array import array
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import octavo_kernels
from benchmarks.common.arguments import make_parser
from benchmarks.common.random_model import SHAPES
from octavo import machine
from octavo.engine.config import EngineConfig
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.sequence import Sequence
from octavo.engine.startup.build import load_weights
from octavo.engine.step import Chunk
from octavo.engine.types import Request
from octavo.models.config import ModelConfig, parse_config
from octavo.models.loader.sharding import Shard
from octavo.models.loader.source import ModelSource
from octavo_kernels.memory import lazy_zeros
from tests.support.model_shapes import RandomTensors

_DENSE_SHAPES = "SmolLM2-135M", "Llama-3.2-1B"  # `work_of` does not count recurrent layers
# Sequences, the tokens that each has cached, and those that it adds.
_STEPS = {"1 stream": (1, 256, 1), "16 streams": (16, 256, 1), "a prompt": (1, 1024, 256)}
_FLAGS = {"avx2": "-DOCTAVO_AVX2", "avx512": "-DOCTAVO_AVX512", "neon": "-DOCTAVO_NEON"}
_FLAGS["avx512vnni"] = "-DOCTAVO_AVX512 -DOCTAVO_VNNI"
_FLAGS["neondot"] = _FLAGS["neon"]
_MEMORY, _TURNS = 1 << 30, 6
_READS = [*itertools.product((1, 2, 4, 8), (0, 1024))]  # streams, and bytes fetched ahead
_KERNELS = "linear", "attention", "rms_norm", "rotary"


class Peaks:
    """The machine's peak memory bandwidth, and its peak rates of multiply-adds.

    Each is the best of many tries, since whatever disturbs a try only makes it slower.
    """

    def __init__(self, kernels: str, threads: int) -> None:
        here, self._threads = Path(__file__), threads
        with tempfile.TemporaryDirectory() as folder:
            flags = f"-std=c++17 -O3 -march=native -shared -fPIC {_FLAGS.get(kernels, '')}".split()
            paths = "-I", here.parents[2] / "kernels/csrc", here.with_suffix(".cpp")
            command = [os.environ.get("CXX", "c++"), *flags, *paths, "-o", f"{folder}/probe.so"]
            subprocess.run(list(map(str, command)), check=True)
            self._probe = ctypes.CDLL(f"{folder}/probe.so")
        self._memory = lazy_zeros(_MEMORY).fill_(1)
        self.bandwidth = self.int16 = self.float32 = 0.0

    def try_again(self) -> None:
        self.bandwidth = max(self.bandwidth, *itertools.starmap(self._read, _READS))
        self.int16 = max(self.int16, self._multiply("int16"))
        self.float32 = max(self.float32, self._multiply("float32"))

    def _read(self, streams: int, ahead: int) -> float:
        share = _MEMORY // self._threads

        def work(thread: int) -> float:
            start = ctypes.c_void_p(self._memory.data_ptr() + thread * share)
            self._probe.read_memory(start, ctypes.c_size_t(share), streams, ahead)
            return share

        return self._best(work)

    def _multiply(self, kind: str) -> float:
        call, zeros = self._probe[f"multiply_{kind}"], (ctypes.c_int * 64)()
        call.restype = ctypes.c_double
        return self._best(lambda _: call(zeros, 3 * 10**6, ctypes.byref(ctypes.c_float())))

    def _best(self, work: Callable[[int], float]) -> float:
        rates = []
        with ThreadPoolExecutor(self._threads) as pool:
            for _ in range(4):
                start = time.perf_counter()
                rates.append(
                    sum(pool.map(work, range(self._threads))) / (time.perf_counter() - start)
                )
        return max(rates)


class _SingleKernelOps:
    """Wraps the ops so that only one kernel runs, at its usual place in each layer."""

    def __init__(self, ops: Any, kernel: str) -> None:
        self._ops, self._skipped = ops, {*_KERNELS, "embed", "gather", "rope_cos_sin"} - {kernel}

    def __getattr__(self, name: str) -> Any:
        return (lambda *_, **__: None) if name in self._skipped else getattr(self._ops, name)


def work_of(
    config: ModelConfig, count: int, cached: int, new: int
) -> dict[str, tuple[float, float]]:
    """Returns, by kernel, the bytes that a step must read from memory and its multiply-adds."""
    layers, table = len(config.layers), config.vocab_size * config.hidden_size
    body = layers * config.active_layer_parameters
    # After its keys and values, the last layer computes only the rows that sample.
    spared = config.active_layer_parameters
    spared -= config.hidden_size * config.head_dim * (config.heads + 2 * config.kv_heads)
    pairs = 2 * count * layers * config.head_dim
    work = {
        "linear": (body + table, count * (new * body - (new - 1) * spared + table)),
        "attention": (
            2 * pairs * config.kv_heads * (cached + new),
            pairs * config.heads * new * (cached + (new + 1) / 2),
        ),
    }
    (weights, products), (cache, scores) = work.values()
    return {**work, "whole step": (weights + cache, products + scores)}


def measure(config: ModelConfig, quantization: str) -> Iterator[tuple[str, str, float]]:
    """Yields the best time in seconds of each kernel in each kind of step."""
    settings = EngineConfig(ModelSource("random"), quantization=quantization, num_blocks=512)
    (model, kv_cache, *_), _, limits, _ = load_weights(
        settings, config, RandomTensors("cpu"), Shard()
    )
    ops = model.ops
    caches, runners = kv_cache.allocate(512), {}
    for cache in caches:  # or all its pages would be the system's one page of zeros
        cache.data.fill_(1)
    for kernel in ("whole step", *_KERNELS):
        model.ops = _SingleKernelOps(ops, kernel) if kernel in _KERNELS else ops
        runners[kernel] = ModelRunner(model, caches, limits)
    for step, (count, cached, new) in _STEPS.items():
        chunks, each = [], math.ceil((cached + new) / limits.block_size)
        for n in range(count):
            sequence = Sequence(Request("", [n] * (cached + new), SamplingParams(1, 0.7, 0.9)))
            sequence.blocks = array("i", range(n * each, (n + 1) * each))
            sequence.computed = cached
            chunks.append(Chunk(sequence, new, True))
        # In turns, so that a slow spell of the machine does not fall on one kernel alone.
        best = dict.fromkeys(runners, math.inf)
        for _, (kernel, runner) in itertools.product(range(_TURNS), runners.items()):
            seconds = _seconds(runner, chunks, kernel == "whole step", 1 if new > 1 else 8)
            best[kernel] = min(best[kernel], seconds)
        yield from ((step, kernel, seconds) for kernel, seconds in best.items())


def _seconds(runner: ModelRunner, chunks: list[Chunk], samples: bool, repeats: int) -> float:
    def run() -> None:
        runner.forward(chunks)
        if samples:
            runner.sample([chunk.sequence for chunk in chunks])()

    return min(timeit.repeat(run, number=1, repeat=repeats))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=_DENSE_SHAPES, default=_DENSE_SHAPES)
    parser.add_argument(
        "--quantizations", nargs="+", choices=["fp8", "int8"], default=["fp8", "int8"]
    )
    arguments = parser.parse_args()
    kernels, threads = octavo_kernels.available()[0], machine.usable_cores()
    peaks, found = Peaks(kernels, threads), []
    for name, quantization in itertools.product(arguments.shapes, arguments.quantizations):
        for row in measure(parse_config(SHAPES[name]), quantization):
            found.append((name, quantization, *row))
            if row[1] == "whole step":
                peaks.try_again()
    print(f"{kernels} on {threads} cores, per second: {peaks.bandwidth / 1e9:.1f} GB, and", end=" ")
    print(f"{peaks.int16 / 1e9:.0f} G int16 or {peaks.float32 / 1e9:.0f} G float32 multiply-adds")
    print("\n| Shape | Weights | Step | Kernel | ms | Of bandwidth | Of int16 peak |")
    print("|---|---|---|---|--:|--:|--:|")
    for name, quantization, step, kernel, seconds in found:
        work = work_of(parse_config(SHAPES[name]), *_STEPS[step]).get(kernel, (0, 0))
        limits = zip(work, (peaks.bandwidth, peaks.int16), strict=True)
        shares = [f"{amount / seconds / most:.0%}" if amount else "" for amount, most in limits]
        cells = [name, quantization, step, kernel, f"{1e3 * seconds:.4g}", *shares]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
