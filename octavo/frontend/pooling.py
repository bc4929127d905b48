"""Takes a request's inputs through an embedding model or a reranker, in small batches (parts).

All inputs are tokenised first, so that a refusal wastes no forward pass. A request has only a few
parts in flight at once, so a small request waits behind those and not behind all of a large one.
"""

import asyncio
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from octavo.config.settings import Settings
from octavo.errors import OverloadedError, RequestError, invalid_field
from octavo.frontend.stages import call_stage
from octavo.models.pooling.config import EmbeddingConfig
from octavo.models.pooling.inputs import EmbedInput, EmbedJob, Pair, TokenizeJob, group_by_length
from octavo.models.pooling.rerank_config import RerankConfig

MAX_TOKENS = 1 << 21  # of one request
STAGES = {"embed": "embedder", "rerank": "reranker"}  # by task
_PART_CHARACTERS, _PART_TOKENS = 1 << 17, 2048
_PARTS_PER_REPLICA = 2  # one is in transit while the other is computed
_MAX_HELD = 1 << 15  # inputs of all open requests
# Every request counts as at least this many inputs. One with no more than this is admitted until
# twice _MAX_HELD inputs are open, so that large requests cannot shut small ones out.
_FEW = 16

Inputs = Sequence[str | list[int] | Pair]


class Embedded(NamedTuple):
    """A vector for each input, and how many tokens were read."""

    vectors: list[bytes]  # little-endian float32
    tokens: int


class Embedders(Protocol):
    """The replicas of a pooling model, which tokenize and embed. In a server, Ray handles."""

    async def tokenize(self, job: TokenizeJob) -> list[EmbedInput] | RequestError: ...

    async def embed(self, job: EmbedJob) -> list[bytes] | RequestError: ...

    async def failed(self, stage: str) -> bool: ...


class PoolingPipeline:
    """What the pipelines of embeddings and of reranking share."""

    def __init__(
        self, embedders: Embedders, model: EmbeddingConfig | RerankConfig, settings: Settings
    ) -> None:
        self._embedders, self._stage = embedders, STAGES[model.task]
        self._timeout, self._context_length = settings.request_timeout_s, model.context_length
        self._max_in_flight = _PARTS_PER_REPLICA * settings.pooling[model.task].replicas.max
        self._held = self.served = 0

    async def run(
        self, inputs: Inputs, cut_to: int | None, dimensions: int | None = None
    ) -> Embedded:
        """Returns the vectors. `cut_to` truncates each input, and -1 is the model's limit."""
        if (cut_to or 0) > (most := self._context_length):
            raise invalid_field("truncate_prompt_tokens", f"this model reads {most} tokens at most")
        weight = max(len(inputs), _FEW)
        if self._held + weight > _MAX_HELD * (1 if weight > _FEW else 2):
            message = f"Too many inputs are waiting for the {self._stage}. Try again shortly."
            raise OverloadedError(message, code="queue_full")
        self._held += weight
        try:
            work = self._run(inputs, most if cut_to == -1 else cut_to, dimensions)
            embedded = await call_stage(self._stage, work, self._embedders.failed, self._timeout)
        finally:
            self._held -= weight
        self.served += 1
        return embedded

    async def _run(
        self, inputs: Inputs, cut_to: int | None, dimensions: int | None
    ) -> Embedded | RequestError:
        passages: list[EmbedInput] = []
        tokens = 0
        for job in _tokenize_jobs(inputs, cut_to):
            if isinstance(read := await self._embedders.tokenize(job), RequestError):
                return read
            passages += read
            if (tokens := tokens + sum(len(passage.ids) for passage in read)) > MAX_TOKENS:
                field = "documents" if isinstance(inputs[0], Pair) else "input"
                return invalid_field(field, f"a request may have {MAX_TOKENS:,} tokens at most")
        vectors, parts = [b""] * len(passages), group_by_length(passages, _PART_TOKENS)

        async def worker() -> None:
            for part in parts:
                job = EmbedJob([passages[index] for index in part], dimensions)
                if isinstance(answer := await self._embedders.embed(job), RequestError):
                    raise answer
                for index, vector in zip(part, answer, strict=True):
                    vectors[index] = vector

        workers = [
            asyncio.create_task(worker()) for _ in range(min(self._max_in_flight, len(passages)))
        ]
        try:
            await asyncio.gather(*workers)
        finally:
            for task in workers:
                task.cancel()
        return Embedded(vectors, tokens)


def _tokenize_jobs(inputs: Inputs, cut_to: int | None) -> Iterator[TokenizeJob]:
    """Splits the inputs into parts to tokenise, of about `_PART_CHARACTERS` each."""
    first = size = 0
    for end, given in enumerate(inputs, 1):
        size += given.characters if isinstance(given, Pair) else len(given)
        if size >= _PART_CHARACTERS or end == len(inputs):
            yield TokenizeJob(inputs[first:end], first, cut_to)
            first, size = end, 0
