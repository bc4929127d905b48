"""The generator deployment: token ids in, token ids out.

`serve.batch` only gathers arrivals and admits them. Continuous batching is the engine's job.
"""

import asyncio
import collections
import contextlib
import dataclasses
import functools
import os
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

from ray import serve

from deployments.actors.tensor_parallel_worker import start_workers
from deployments.autoscaling import AutoscalingMetrics
from deployments.handles.methods import ABORT, GENERATE, Submission
from deployments.ray_compat import serve_logger
from deployments.replica_pool import PoolHandle, ReplicaPool
from deployments.rpc_replica import RpcReplica
from octavo import machine
from octavo.config.model_version import ModelVersion
from octavo.config.settings import Settings
from octavo.engine.config import EngineConfig
from octavo.engine.types import Ack, EngineStats, Output, Request, RuntimeInfo
from octavo.errors import RequestError, UnavailableError
from octavo.observability.event_log import EventQuery, EventReport
from octavo.replica.startup import start_engine
from octavo.routing.load_tracker import load_report
from octavo.rpc.codec import from_differences
from octavo.tokenizer.vocabulary import GrammarVocabulary

if TYPE_CHECKING:
    from octavo.replica.model_updater import ModelUpdater


class Generator(RpcReplica):
    """Runs one engine: admits requests through `serve.batch` and streams their tokens back.

    The same class serves a single pool, a prefill pool and a decode pool. A decode replica is one
    that is given a handle to the `prefill` pool.

    Requests and aborts come by RPC, and all else through Serve handles. A handle call's `selector`
    argument is only for the caller's router (see `ReplicaSelector`), and arrives here as None.
    """

    async def __init__(  # type: ignore[misc]
        self,
        config: EngineConfig,
        settings: Settings,
        vocabulary: str,
        target_requests: int,
        progress_file: Path | None,
        prefill: PoolHandle | None,
    ) -> None:
        super().__init__()
        progress = functools.partial(_write_progress, progress_file) if progress_file else None
        self._workers: list[Any] = []

        def start_ranks() -> Any:
            if config.tensor_parallel_size == 1:
                return None
            ranks, self._workers = start_workers(config, _exit)
            return ranks

        engine, hashes = start_engine(config, settings, progress, start_ranks)
        machine.prepare_threads()
        # Imported here, because the process that builds the graph has no use for torch.
        from octavo.replica.engine_replica import EngineReplica

        self._runtime, source = engine.runtime, config.source
        # A draft layer and a pool for sliding windows change what a KV payload holds.
        layout = (
            config.block_size,
            self._runtime.speculation == "mtp",
            self._runtime.window_blocks > 0,
        )
        self._autoscaling_metrics = AutoscalingMetrics(
            engine.runtime, target_requests, engine.scheduler.limits.max_tokens
        )
        self._prefills: collections.Counter[str] = collections.Counter()  # open calls, by caller
        self._batch_wait = settings.batch_wait_ms / 1e3
        self._admit = cast(Any, self.admit)  # its type lacks the setters
        self._admit.set_max_batch_size(settings.max_batch_size)
        prefill_pool = prefill and ReplicaPool(prefill)

        async def call_prefill(request: Request) -> Output | RequestError:
            assert prefill_pool
            return await prefill_pool.prefill(kv_format, self._updater.version, request)

        self._replica = EngineReplica(
            engine,
            config,
            settings,
            functools.partial(GrammarVocabulary, source.folder(), source.trust_remote_code),
            serve.get_replica_context().replica_id.unique_id,
            hashes,
            admit=self._enqueue,
            on_death=lambda: _exit("the engine's thread died"),
            prefill=call_prefill if prefill else None,
        )
        self._updater: ModelUpdater = self._replica.updater
        kv_format = {"kv_format": f"{self._updater.start_fingerprint}/{layout}"}
        # What this replica serves. A call may require any of these entries.
        self.metadata = {"name": settings.name, "vocabulary": vocabulary} | kv_format
        self.metadata["fingerprint"] = self._updater.start_fingerprint
        self.rpc.streaming(GENERATE, self._generate)
        self.rpc.unary(ABORT, self._abort)

    @serve.batch
    async def admit(self, calls: list[list[Request]]) -> list[RequestError | None]:
        """Hands calls that arrived together to the engine. Returns each one's refusal, or None."""
        return self._replica.intake.submit(calls)

    async def _generate(self, submission: Submission) -> AsyncGenerator[Ack | list[Output], None]:
        """Admits requests and yields an ack, then outputs if this call is the output stream."""
        requests = from_differences(Request, submission.requests)
        if refusal := await self._get_ready(submission.required, submission.version):
            yield Ack(requests[0].id, refusal)
            return
        messages = self._replica.output_streams.generate(submission.ingress, requests)
        async with contextlib.aclosing(messages):
            async for message in messages:
                yield message

    async def _abort(self, ids: list[str]) -> None:
        self._replica.intake.abort(ids)

    async def prefill(
        self,
        caller: str,
        required: dict[str, str],
        version: ModelVersion,
        request: Request,
        selector: None = None,
    ) -> Output | RequestError:
        """Computes a prompt's KV blocks for a decode replica, and returns them in the output."""
        if refusal := await self._get_ready(required, version):
            return refusal
        self._prefills.update([caller])
        try:
            return await self._replica.unary_requests.run(request, self._replica.admit)
        finally:
            self._prefills -= collections.Counter([caller])

    async def stage(
        self, folder: str, adapter: str | None, selector: None = None
    ) -> str | RequestError:
        """Loads and checks new weights or an adapter, and returns their hash."""
        try:
            return await self._updater.stage(folder, adapter)
        except RequestError as error:
            return error

    async def discard_staged(self, selector: None = None) -> None:
        self._updater.staged = None

    async def version(self, selector: None = None) -> ModelVersion:
        return self._updater.version

    async def update_to(
        self, version: ModelVersion, adapter: str | None, selector: None = None
    ) -> str | RequestError:
        """Moves to a version, and returns the fingerprint of the base model or of an adapter."""
        return await self._get_ready({}, version) or self._updater.hashes.fingerprint(adapter)

    async def reset_prefix_cache(self, selector: None = None) -> None:
        await self._updater.reset_prefix_cache()

    async def probe(self, selector: None = None) -> str | None:
        """Generates a token, for `/health_generate`. Returns None, or why it could not."""
        return await self._replica.unary_requests.probe()

    async def describe(self, selector: None = None) -> tuple[RuntimeInfo, EngineStats]:
        adapters = tuple(self._updater.version.adapters)
        return dataclasses.replace(self._runtime, adapters=adapters), self._replica.loop.stats()

    async def observe(self, query: EventQuery, selector: None = None) -> EventReport:
        """Returns the engine's recent events, for `/engine/events` and `/engine/snapshot`."""
        return self._replica.loop.observer.report(query)

    async def record_routing_stats(self) -> dict[str, Any]:
        """Serve's hook: reports this replica's load to every caller."""
        return load_report(self._prefills or self._replica.output_streams.loads())

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """Serve's hook: reports the autoscaling metrics (see autoscaling.py)."""
        stats, transfers = self._replica.loop.stats(), self._replica.kv_transfers
        # A health probe is no reason to stay up.
        admitted = stats.admitted - self._replica.unary_requests.probes
        in_prefill = transfers.in_prefill() if transfers else ()
        return self._autoscaling_metrics(dataclasses.replace(stats, admitted=admitted), in_prefill)

    async def check_health(self) -> None:
        """Serve's hook: exits if the engine is stuck, and pings each tensor-parallel worker."""
        if fault := self._replica.loop.fault():
            _exit(fault)
        await asyncio.gather(*(worker.ping.remote() for worker in self._workers))

    async def _get_ready(
        self, required: dict[str, str], version: ModelVersion | None
    ) -> RequestError | None:
        """Catches up with a caller's version. Returns why this replica cannot serve it, if so."""
        if not required.items() <= self.metadata.items():
            message = "The model is being replaced, and no generator for this request is up."
            return UnavailableError(message, code="replica_lost")
        return await self._updater.update_to(version) if version else None

    async def _enqueue(self, requests: list[Request]) -> RequestError | None:
        """Admits one call's requests through `serve.batch`, with no wait if the engine is idle."""
        self._admit.set_batch_wait_timeout_s(0 if self._replica.loop.idle else self._batch_wait)
        refusal: RequestError | None = await self._admit(requests)
        return refusal


def _write_progress(file: Path, done: int, total: int) -> None:
    """Writes how far the weights have loaded, for the progress bar of `octavo serve`."""
    # For a replacement replica the file's folder is gone, and nobody is watching.
    with contextlib.suppress(OSError):
        file.write_text(f"{done} {total}\n")


def _exit(reason: str) -> NoReturn:
    """Ends the process at once. Serve would first drain it, and its requests would hang."""
    serve_logger.critical("ending this replica: %s", reason)
    os._exit(1)
