"""The embedder and reranker deployments: texts to token ids, and those to vectors or scores."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from ray import serve

from deployments.ray_compat import set_up_replica
from octavo import machine
from octavo.config.served_model import PoolingConfig
from octavo.errors import RequestError, UnavailableError
from octavo.models.loader.source import ModelSource
from octavo.models.pooling.inputs import EmbedInput, EmbedJob, TokenizeJob


class Embedder:
    """Runs a pooling model. `serve.batch` joins the calls that arrive during a forward pass.

    Each call names the model that it wants, so that during a redeploy no answer holds the vectors
    of another model.
    """

    def __init__(self, config: PoolingConfig, gpu_memory: float, models_per_machine: int) -> None:
        """`gpu_memory` is the share of a GPU's memory that it may use, or 0 to run on the CPU."""
        # Imported here, because the process that builds the graph has no use for torch.
        import torch

        from octavo.engine.startup.resolution import require_gpu
        from octavo.models.pooling.registry import load_pooling_model

        set_up_replica()
        torch.set_num_threads(max(1, machine.usable_cores() // models_per_machine))
        if gpu_memory:
            require_gpu()
            torch.cuda.set_per_process_memory_fraction(float(gpu_memory))
        device = "cuda" if gpu_memory else "cpu"
        self._source, self._model = config.source, load_pooling_model(config, device)
        machine.return_freed_memory()
        machine.prepare_threads()
        self._readers, self._runner = ThreadPoolExecutor(4), ThreadPoolExecutor(1)

    async def ping(self) -> None:
        """Does nothing. `/health` calls it to detect a frozen replica."""

    async def tokenize(
        self, source: ModelSource, job: TokenizeJob
    ) -> list[EmbedInput] | RequestError:
        """Tokenizes a request's inputs."""
        if source != self._source:
            return _wrong_model_error()
        return await asyncio.wrap_future(self._readers.submit(self._model.tokenize, job))

    async def embed(self, source: ModelSource, job: EmbedJob) -> list[bytes] | RequestError:
        """Returns one vector for each of the job's inputs."""
        if source != self._source:
            return _wrong_model_error()
        return await self._embed_batch(job)

    @serve.batch(max_batch_size=32, batch_wait_timeout_s=0)
    async def _embed_batch(self, jobs: list[EmbedJob]) -> list[list[bytes] | RequestError]:
        return await asyncio.wrap_future(self._runner.submit(self._model.embed, jobs))


def _wrong_model_error() -> RequestError:
    message = "The model is being replaced. Try again."
    return UnavailableError(message, code="replica_lost")
