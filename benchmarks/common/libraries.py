"""Runs loads on engines that are called as libraries, and so pay for no HTTP or tokenising."""

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING, Any

from benchmarks.common.workloads import Result, summarise
from octavo.cli.bench.driver import Trace
from octavo.cli.bench.workloads import TEMPERATURE, TOP_P, BenchRequest, Load
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Request
from octavo.models.loader.source import ModelSource

if TYPE_CHECKING:
    from octavo.engine.core import Engine

Progress = Iterator[tuple[int, int, bool]]  # a request's key, its new tokens, and whether it ended


def isolated(function: Callable[..., list[Result]], *arguments: object) -> list[Result]:
    """Calls the function in a process of its own, so that no thread pool outlives its turn."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure_engine(model: str, quantization: str, loads: list[Load]) -> list[Result]:
    """Measures octavo's bare engine, without speculative decoding."""
    from octavo.engine.config import EngineConfig
    from octavo.engine.startup.build import load_engine

    config = EngineConfig(ModelSource(model), quantization=quantization, disable_speculation=True)
    return drive_engine(load_engine(config), loads)


def drive_engine(engine: "Engine", loads: list[Load]) -> list[Result]:
    """Measures an engine that is already loaded."""

    def add(key: int, request: BenchRequest) -> None:
        sampling = SamplingParams(request.max_tokens, TEMPERATURE, TOP_P, seed=key)
        engine.add(Request(str(key), request.ids, sampling))

    def step() -> Progress:
        return ((int(o.id), len(o.tokens), o.finish_reason is not None) for o in engine.step())

    return _drive(add, step, loads)


def measure_openvino(
    gguf: str, properties: dict[str, Any], step_tokens: int, loads: list[Load]
) -> list[Result]:
    """Measures OpenVINO GenAI's continuous batching pipeline."""
    import numpy as np
    import openvino
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = 2  # GiB
    scheduler.max_num_batched_tokens = step_tokens
    pipeline = genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", properties)
    handles: dict[int, Any] = {}

    def add(key: int, request: BenchRequest) -> None:
        config = genai.GenerationConfig(
            max_new_tokens=request.max_tokens,
            do_sample=True,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            ignore_eos=True,
            rng_seed=key,
        )
        ids = openvino.Tensor(np.array([request.ids], dtype=np.int64))
        handles[key] = pipeline.add_request(key, ids, config)

    def step() -> Progress:
        pipeline.step()
        for key, handle in list(handles.items()):
            tokens = 0
            while handle.can_read():
                tokens += sum(len(output.generated_ids) for output in handle.read().values())
            if ended := handle.get_status() != genai.GenerationStatus.RUNNING:
                del handles[key]
            if tokens or ended:
                yield key, tokens, ended

    return _drive(add, step, loads)


def measure_transformers(model: str, dtype: str, loads: list[Load]) -> list[Result]:
    """Measures transformers' `generate`, in static batches of up to 16."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)

    def generate(requests: list[BenchRequest]) -> list[Trace]:
        traces = [Trace(request, time.perf_counter()) for request in requests]

        def note_step(ids: torch.Tensor, scores: object) -> torch.Tensor:
            for trace in traces:
                if trace.tokens < trace.request.max_tokens:
                    trace.tokens += 1
                    trace.arrivals.append(time.perf_counter())
            return torch.tensor([trace.tokens == trace.request.max_tokens for trace in traces])

        width = max(len(request.ids) for request in requests)
        ids = torch.tensor(
            [[-1] * (width - len(request.ids)) + request.ids for request in requests]
        )
        network.generate(
            ids.clamp(min=0),
            attention_mask=ids >= 0,
            max_new_tokens=max(request.max_tokens for request in requests),
            do_sample=True,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            eos_token_id=None,
            stopping_criteria=[note_step],
        )
        return traces

    results = []
    for load in loads:
        size = min(load.streams, 16)
        batches = (
            load.requests[start : start + size] for start in range(0, len(load.requests), size)
        )
        results.append(summarise([trace for batch in batches for trace in generate(batch)]))
    return results


def _drive(
    add: Callable[[int, BenchRequest], None], step: Callable[[], Progress], loads: list[Load]
) -> list[Result]:
    """Steps an engine through each load, keeping as many requests open as it has streams."""
    keys, results = itertools.count(), []
    for load in loads:
        traces: dict[int, Trace] = {}
        active = 0
        while active or len(traces) < len(load.requests):
            for request in load.requests[len(traces) : len(traces) + load.streams - active]:
                traces[key := next(keys)] = Trace(request, time.perf_counter())
                add(key, request)
                active += 1
            for key, tokens, ended in step():
                traces[key].tokens += tokens
                traces[key].arrivals.append(time.perf_counter())
                active -= ended
        results.append(summarise(list(traces.values())))
    return results
