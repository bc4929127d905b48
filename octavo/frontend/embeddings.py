"""Takes a request's inputs through the embedders, in small batches (parts).

All inputs are tokenised first, so that a refusal wastes no forward pass. A request has only a few
parts in flight at once, so a small request waits behind those and not behind all of a large one.
"""

import asyncio
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from octavo.config.settings import Settings
from octavo.errors import OverloadedError, RequestError, invalid_field
from octavo.frontend.stages import call_stage
from octavo.models.pooling.config import EmbeddingConfig, Normalize
from octavo.models.pooling.inputs import EmbedInput, EmbedJob, TokenizeJob, group_by_length

MAX_TOKENS = 1 << 21  # of one request
_PART_CHARACTERS, _PART_TOKENS = 1 << 17, 2048
_PARTS_PER_REPLICA = 2  # one is in transit while the other is computed
_MAX_HELD = 1 << 15  # inputs of all open requests
# Every request counts as at least this many inputs. One with no more than this is admitted until
# twice _MAX_HELD inputs are open, so that large requests cannot shut small ones out.
_FEW = 16
_SEND_TEXT = (
    "it has token ids, which clients usually take from OpenAI's tokenizer and which mean other "
    "words to this model. Send text: in LangChain, give OpenAIEmbeddings "
    "check_embedding_ctx_length=False. If the ids are this model's own, start the server with "
    "--allow-token-ids (allow_token_ids)."
)


class EmbeddingRequest(NamedTuple):
    """The texts, or lists of token ids, to embed."""

    inputs: list[str | list[int]]
    cut_to: int | None = None  # truncates each input to this many tokens; -1 is the model's limit
    dimensions: int | None = None
    normalize: bool | None = None  # what the client expects; refused if the model differs


class Embedded(NamedTuple):
    """A vector for each input, and how many tokens were read."""

    vectors: list[bytes]  # little-endian float32
    tokens: int


class Embedders(Protocol):
    """The embedder replicas, which tokenize and embed. In a server, Ray handles."""

    async def tokenize(self, job: TokenizeJob) -> list[EmbedInput] | RequestError: ...

    async def embed(self, job: EmbedJob) -> list[bytes] | RequestError: ...

    async def failed(self, stage: str) -> bool: ...


class EmbeddingPipeline:
    """Serves the embedding model's requests."""

    def __init__(self, embedders: Embedders, model: EmbeddingConfig, settings: Settings) -> None:
        self._embedders, self._model = embedders, model
        self._timeout, self._allow_token_ids = settings.request_timeout_s, settings.allow_token_ids
        replicas = settings.embedding_replicas
        self._max_in_flight = _PARTS_PER_REPLICA * (replicas.max if replicas else 1)
        self._held = self.served = 0

    async def embed(self, request: EmbeddingRequest) -> Embedded:
        self._check(request)
        weight = max(len(request.inputs), _FEW)
        if self._held + weight > _MAX_HELD * (1 if weight > _FEW else 2):
            message = "Too many inputs are waiting for an embedder. Try again shortly."
            raise OverloadedError(message, code="queue_full")
        self._held += weight
        most = self._model.context_length
        try:
            work = self._run(request._replace(cut_to=most) if request.cut_to == -1 else request)
            embedded = await call_stage("embedder", work, self._embedders.failed, self._timeout)
        finally:
            self._held -= weight
        self.served += 1
        return embedded

    def _check(self, request: EmbeddingRequest) -> None:
        if not self._allow_token_ids and any(isinstance(each, list) for each in request.inputs):
            raise invalid_field("input", _SEND_TEXT)
        if (request.dimensions or 0) > self._model.dimensions:
            raise invalid_field("dimensions", f"this model has {self._model.dimensions}")
        if (request.cut_to or 0) > (most := self._model.context_length):
            raise invalid_field("truncate_prompt_tokens", f"this model reads {most} tokens at most")
        normalizes = any(isinstance(step, Normalize) for step in self._model.head)
        if request.normalize not in (None, normalizes):
            reason = f"this model {'always' if normalizes else 'never'} normalises its vectors"
            raise invalid_field(
                "normalize", f"{reason}, whatever use_activation or embd_normalize say"
            )

    async def _run(self, request: EmbeddingRequest) -> Embedded | RequestError:
        passages: list[EmbedInput] = []
        tokens = 0
        for job in _tokenize_jobs(request):
            if isinstance(read := await self._embedders.tokenize(job), RequestError):
                return read
            passages += read
            if (tokens := tokens + sum(len(passage.ids) for passage in read)) > MAX_TOKENS:
                return invalid_field("input", f"a request may have {MAX_TOKENS:,} tokens at most")
        vectors, parts = [b""] * len(passages), group_by_length(passages, _PART_TOKENS)

        async def worker() -> None:
            for part in parts:
                job = EmbedJob([passages[index] for index in part], request.dimensions)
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


def _tokenize_jobs(request: EmbeddingRequest) -> Iterator[TokenizeJob]:
    """Splits the inputs into parts to tokenise, of about `_PART_CHARACTERS` each."""
    first = size = 0
    for end, given in enumerate(request.inputs, 1):
        if (size := size + len(given)) >= _PART_CHARACTERS or end == len(request.inputs):
            yield TokenizeJob(request.inputs[first:end], first, request.cut_to)
            first, size = end, 0
