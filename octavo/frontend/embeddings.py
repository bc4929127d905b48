"""Checks a request for embeddings against the model, and runs it."""

from typing import NamedTuple

from octavo.config.settings import Settings
from octavo.errors import invalid_field
from octavo.frontend.pooling import Embedded, Embedders, PoolingPipeline
from octavo.models.pooling.config import EmbeddingConfig, Normalize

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


class EmbeddingPipeline(PoolingPipeline):
    """Serves the embedding model's requests."""

    def __init__(self, embedders: Embedders, model: EmbeddingConfig, settings: Settings) -> None:
        super().__init__(embedders, model, settings)
        self._model, self._allow_token_ids = model, settings.allow_token_ids

    async def embed(self, request: EmbeddingRequest) -> Embedded:
        self._check(request)
        return await self.run(request.inputs, request.cut_to, request.dimensions)

    def _check(self, request: EmbeddingRequest) -> None:
        if not self._allow_token_ids and any(isinstance(each, list) for each in request.inputs):
            raise invalid_field("input", _SEND_TEXT)
        if (request.dimensions or 0) > self._model.dimensions:
            raise invalid_field("dimensions", f"this model has {self._model.dimensions}")
        normalizes = any(isinstance(step, Normalize) for step in self._model.head)
        if request.normalize not in (None, normalizes):
            reason = f"this model {'always' if normalizes else 'never'} normalises its vectors"
            raise invalid_field(
                "normalize", f"{reason}, whatever use_activation or embd_normalize say"
            )
