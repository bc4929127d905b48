"""Texts to token ids, and those to vectors. `serve.batch` joins what arrives during a pass."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from ray import serve

from deployments.replica_setup import set_up_replica
from octavo import machine
from octavo.errors import RequestError, UnavailableError
from octavo.models.loader.source import ModelSource
from octavo.models.pooling.config import EmbeddingConfig
from octavo.models.pooling.inputs import EmbedJob, Passage, ReadJob


class Embedder:
    """A call names its model: during a redeploy, no answer may hold another's vectors."""

    def __init__(self, config: EmbeddingConfig, on_gpu: bool, sharing: int) -> None:
        # Here, because whatever builds the graph imports this module and has no use for torch.
        import torch

        from octavo.engine.startup.resolution import require_gpu
        from octavo.models.pooling.model import EmbeddingModel

        set_up_replica()
        torch.set_num_threads(max(1, machine.usable_cores() // sharing))
        if on_gpu:
            require_gpu()
        device = "cuda" if on_gpu else "cpu"
        self._source, self._model = config.source, EmbeddingModel(config, device)
        machine.return_freed_memory()
        machine.prepare_threads()
        self._readers, self._runner = ThreadPoolExecutor(4), ThreadPoolExecutor(1)

    async def ping(self) -> None:
        """Does nothing. `/health` calls it to detect a frozen replica."""

    async def read(self, source: ModelSource, job: ReadJob) -> list[Passage] | RequestError:
        if source != self._source:
            return _of_another_model()
        return await asyncio.wrap_future(self._readers.submit(self._model.read, job))

    async def embed(self, source: ModelSource, job: EmbedJob) -> list[bytes] | RequestError:
        if source != self._source:
            return _of_another_model()
        return await self._together(job)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
    async def _together(self, jobs: list[EmbedJob]) -> list[list[bytes] | RequestError]:
        return await asyncio.wrap_future(self._runner.submit(self._model.embed, jobs))


def _of_another_model() -> RequestError:
    message = "The embedding model is being replaced. Try again."
    return UnavailableError(message, code="replica_lost")
