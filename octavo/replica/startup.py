"""Starts a generator's engine, and times each stage of that."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

from octavo.config.settings import Settings
from octavo.engine.config import EngineConfig
from octavo.engine.startup.backend_selection import NO_KV_TRANSFER
from octavo.errors import StartupError

if TYPE_CHECKING:
    from octavo.engine.core import Engine
    from octavo.engine.distributed.collectives import TensorParallelGroup
    from octavo.replica.model_hashes import ModelHashes


def start_engine(
    config: EngineConfig,
    settings: Settings,
    progress: Callable[[int, int], None] | None,
    start_ranks: Callable[[], "TensorParallelGroup | None"],
) -> tuple["Engine", "ModelHashes"]:
    """Returns a warm engine and its hashes. Its `runtime` has the seconds of each stage."""
    seconds: dict[str, float] = {}
    ends = [time.monotonic()]

    def end_of(stage: str) -> None:
        ends.append(time.monotonic())
        seconds[stage] = round(ends[-1] - ends[-2], 2)

    # Imported here, because the process that builds the graph has no use for torch.
    from octavo.engine.startup import build, cached_start
    from octavo.replica.model_hashes import hash_model

    end_of("import")
    cached_start.keep_compiled_kernels(config)
    ranks = start_ranks()
    config.source.weight_files()
    end_of("download")
    with ThreadPoolExecutor(1) as reader:
        # Hashing reads the shards side by side, so the loader finds them in the page cache.
        weights = reader.submit(cached_start.hash_of_weights, config)
        engine = build.load_engine(config, progress, ranks)
        end_of("load")
        if len(settings.pools) > 1 and engine.runtime.cache != "paged":
            raise StartupError(NO_KV_TRANSFER)
        build.warm_up(engine, settings.warmup_batches)
        end_of("warm_up")
        hashes = hash_model(config, engine, weights.result())
    end_of("fingerprint")
    engine.runtime = replace(engine.runtime, startup_seconds=seconds)
    return engine, hashes
