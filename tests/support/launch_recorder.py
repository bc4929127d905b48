"""Records the kernel launches of a real model's steps on a given GPU, with no GPU and no weights.

The model, the runner and the work list are the engine's own. Only the launches are never run.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

import octavo_kernels
from octavo.engine.config import EngineConfig
from octavo.engine.runner.model_runner import ModelRunner
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.startup.resolution import choose_limits
from octavo.engine.step import unscheduled_chunk
from octavo.models.config import parse_config
from octavo.models.decoder import DecoderModel
from octavo.models.kv_cache_spec import KVCacheAllocator
from octavo.models.loader.checkpoint import Checkpoint
from octavo.models.loader.quantizer import Quantizer
from octavo.models.loader.sharding import Shard
from octavo.models.loader.source import ModelSource
from octavo.models.lora.adapters import Adapters
from octavo_kernels.gpu.attention import HeadSizes
from octavo_kernels.gpu.attention.work_list import Field
from octavo_kernels.gpu.launch import GpuSpec, Launch
from octavo_kernels.gpu.ops import TritonOps, buckets_up_to
from octavo_kernels.ops import GROUP, Gate, Matrix, Replay, ceil_div, round_up
from octavo_kernels.reference import Weight
from tests.support.model_shapes import RandomTensors

# Decode steps, as the context length of each stream.
DECODE_STEPS = {
    "1 stream": [512],
    "64 streams": [512] * 64,
    "256 streams": [512] * 256,
    "one 32k context among 63": [32768] + [512] * 63,
}
_LARGE_WEIGHT = 1 << 20  # elements, which leaves out only the MoE router


class RecordingOps(TritonOps):
    """Triton ops on host memory that is never written, whose replays only list their launches."""

    def __init__(self, gpu: GpuSpec, capability: tuple[int, int]) -> None:
        name = next(name for name, least in octavo_kernels.TRITON.items() if capability >= least)
        super().__init__(name, torch.device("cpu"), graphs=False, gpu=gpu)
        self.scaled_mm_probes = None
        self.recorded: list[Any] = []  # the launches of every bucket
        self.replayed: list[Any] = []

    def quantize(self, values: Tensor, dtype: torch.dtype) -> Matrix:
        return Matrix(values.to("meta", dtype), torch.ones(len(values)))

    def vector(self, values: Tensor) -> Tensor:
        return torch.zeros(values.shape)

    def weight(
        self, matrices: Sequence[Matrix], bias: Tensor | None = None, gated: Gate = Gate.NONE
    ) -> Weight:
        first, parts = matrices[0].values, 2 if gated else 1
        outputs, inputs = len(first) // parts, first.shape[1]
        shape = len(matrices), parts, round_up(outputs, GROUP)
        values = self._zeros(first.dtype, *shape, round_up(inputs, GROUP))
        scales, biases = torch.zeros(*shape, 1), torch.zeros(shape)
        return Weight(values, scales, biases, outputs, inputs, gated, bias is not None)

    def record(self, calls: Callable[[], None], max_tokens: int) -> Replay:
        buckets = buckets_up_to(max_tokens)
        lists = [self.calls_of(calls, tokens) for tokens in buckets]
        self.recorded += (launch for each in lists for launch in each)
        return lambda tokens: self.replayed.extend(lists[bisect.bisect_left(buckets, tokens)])


def bind_model(ops: RecordingOps, raw: dict[str, Any]) -> ModelRunner:
    """Records two layers of the model with this config.json, under a GPU's default settings."""
    config = parse_config(raw | {"num_hidden_layers": 2})
    quantizer = Quantizer(ops, "fp8", 1)
    checkpoint = Checkpoint(
        RandomTensors("meta"), None, ops, torch.bfloat16, quantizer, Adapters({})
    )
    model = DecoderModel(config, checkpoint, ops, Shard())
    limits = choose_limits(EngineConfig(ModelSource(""), device="cuda"), config.max_model_len)
    cache = KVCacheAllocator(ops, model.cache_specs, limits.block_size, torch.bfloat16)
    return ModelRunner(model, cache.allocate(1, 1), limits)


def launches_of(runner: ModelRunner, contexts: list[int], tokens: int = 1) -> list[Launch]:
    """Returns the launches of a step with the last `tokens` of each context.

    Their arguments hold this step's counts and work list until the next call.
    """
    ops, size = runner.ops, runner.limits.block_size
    assert isinstance(ops, RecordingOps)
    chunks = [
        unscheduled_chunk([0] * n, n - tokens, range(ceil_div(n, size)), SamplingParams(1))
        for n in contexts
    ]
    ops.replayed = []
    runner.forward(chunks)
    runner.sample([chunk.sequence for chunk in chunks])
    return ops.replayed


@dataclass(frozen=True)
class Occupancy:
    """How one step's large launches spread over programs."""

    gemm_programs: dict[str, int]  # those that do work, by the weight's outputs and inputs
    attention_work: list[int]  # the keys that each working program reads
    first_sequence_programs: int  # attention's programs that work on the first sequence


def occupancy_of(launches: list[Launch]) -> Occupancy:
    """Counts the programs that get past each kernel's early exit. Experts are chosen at random."""
    gemms: dict[str, int] = {}
    rng = np.random.default_rng(0)
    top_k = max(launch.named_arguments.get("top_k", 0) for launch in launches)
    for launch in launches:
        given = launch.named_arguments
        if launch.name == "_gemm" and given["weights"].numel() >= _LARGE_WEIGHT:
            name = "x".join(str(size) for size in given["weights"].shape if size > 1)
            gemms[name] = _working_gemm_programs(launch, top_k, rng)
    attention = next(launch for launch in launches if launch.name == "paged_attention")
    given = attention.named_arguments
    items = given["items"][: int(given["item_count"][0]) * len(Field)].view(-1, len(Field)).numpy()
    tasks = items.repeat(given["head_groups"] * HeadSizes(*given["HEAD"]).slices, axis=0)
    programs = np.arange(len(tasks)) % attention.grid[0]
    work = np.bincount(programs, tasks[:, Field.STOP] - tasks[:, Field.START]).astype(int)
    return Occupancy(gemms, work.tolist(), len(set(programs[tasks[:, Field.TABLE] == 0])))


def _working_gemm_programs(launch: Launch, top_k: int, rng: np.random.Generator) -> int:
    given = launch.named_arguments
    rows = [int(given["count"])]
    if given["pairs"] is not None:
        chosen = rng.random((rows[0], given["experts"])).argsort()[:, :top_k]
        rows = np.bincount(chosen.ravel()).tolist()
    tiles = sum(ceil_div(each, given["TOKENS"]) for each in rows)
    along_tokens, along_outputs, groups = launch.grid
    return int(min(tiles * given["splits"], along_tokens * groups) * along_outputs)
