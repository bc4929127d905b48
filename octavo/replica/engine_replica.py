"""Joins the parts that serve one engine. The `Generator` deployment and the tests both use it."""

import asyncio
import functools
from collections.abc import Callable

from octavo.config.settings import Settings
from octavo.engine.config import EngineConfig
from octavo.engine.core import Engine
from octavo.engine.sample.structured_output import StructuredOutputManager
from octavo.engine.types import Output
from octavo.replica.engine_loop import EngineLoop
from octavo.replica.kv_transfer import KVTransfers, Prefill
from octavo.replica.model_hashes import ModelHashes
from octavo.replica.model_updater import ModelUpdater
from octavo.replica.output_streams import Admit, OutputStreams
from octavo.replica.unary_requests import UnaryRequests
from octavo.tokenizer.vocabulary import GrammarVocabulary


class EngineReplica:
    """One engine on its thread, with the ways that requests come in and outputs go out.

    A request comes through `output_streams` or `unary_requests`, which pass it through the
    `updater` to `admit`. The owner supplies that, so that it can batch arrivals, and must hand them
    to `intake.submit`.
    With `prefill`, this is a decode replica, whose intake first gets each prompt's KV blocks.

    Make it on the event loop that will use it.
    """

    def __init__(
        self,
        engine: Engine,
        config: EngineConfig,
        settings: Settings,
        vocabulary: Callable[[], GrammarVocabulary],
        replica_id: str,
        hashes: ModelHashes,
        admit: Admit,
        on_death: Callable[[], None],
        prefill: Prefill | None = None,
    ) -> None:
        self.engine = engine
        self.grammars = StructuredOutputManager(vocabulary, engine.runner.logits.width)
        # Indexing the vocabulary takes host memory, which a GPU replica has to spare, and doing it
        # later would pause the engine for many of its short steps.
        if on_gpu := engine.runtime.device == "cuda":
            self.grammars.prepare()
        event_loop = asyncio.get_running_loop()
        self.loop = EngineLoop(
            engine,
            deliver=lambda outputs: event_loop.call_soon_threadsafe(self._deliver, outputs),
            on_death=on_death,
            interval=settings.stream_interval_ms / 1e3,
            max_queued_tokens=settings.max_queued_tokens,
            replica=replica_id,
        )
        self.kv_transfers = None
        if prefill:
            self.kv_transfers = KVTransfers(
                self.loop, engine.scheduler, prefill, self._deliver, on_gpu
            )
        self.intake = self.kv_transfers or self.loop
        self.updater = ModelUpdater(engine, self.loop, config, settings, hashes)
        self.admit = functools.partial(self.updater.admit, admit)
        self.output_streams = OutputStreams(self.grammars.attach, self.admit, self.intake.abort)
        self.unary_requests = UnaryRequests(self.loop)

    def _deliver(self, outputs: list[Output]) -> None:
        self.output_streams.deliver(self.unary_requests.resolve(outputs))
