"""Scores pairs of a query and a document with the reranker."""

import math
import struct
from typing import NamedTuple

from octavo.config.settings import Settings
from octavo.errors import invalid_field
from octavo.frontend.pooling import Embedders, PoolingPipeline
from octavo.models.pooling.inputs import Pair
from octavo.models.pooling.rerank_config import RerankConfig


class ScoreRequest(NamedTuple):
    """The pairs to score. A pair that is too long for the model is truncated."""

    pairs: list[Pair]
    cut_to: int | None = None  # a lower limit than the model's, in tokens
    sigmoid: bool | None = None  # by default, as the model's config says


class Scored(NamedTuple):
    """A score for each pair, and how many tokens were read."""

    scores: list[float]
    tokens: int


class RerankPipeline(PoolingPipeline):
    """Serves the reranker's requests."""

    def __init__(self, embedders: Embedders, model: RerankConfig, settings: Settings) -> None:
        super().__init__(embedders, model, settings)
        self._model = model

    async def score(self, request: ScoreRequest) -> Scored:
        if not self._model.has_prompt and any(pair.instruction for pair in request.pairs):
            raise invalid_field("instruction", "this reranker takes none")
        vectors, tokens = await self.run(request.pairs, request.cut_to)
        logits = struct.unpack(f"<{len(vectors)}f", b"".join(vectors))
        if not (self._model.sigmoid if request.sigmoid is None else request.sigmoid):
            return Scored(list(logits), tokens)
        return Scored([(1 + math.tanh(logit / 2)) / 2 for logit in logits], tokens)
