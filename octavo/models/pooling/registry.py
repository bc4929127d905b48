"""Loads a pooling model of either kind."""

from octavo.models.pooling.batching import PoolingModel
from octavo.models.pooling.config import EmbeddingConfig
from octavo.models.pooling.embedding_model import EmbeddingModel
from octavo.models.pooling.rerank_config import RerankConfig
from octavo.models.pooling.rerank_model import RerankModel


def load_pooling_model(config: EmbeddingConfig | RerankConfig, device: str = "cpu") -> PoolingModel:
    if isinstance(config, RerankConfig):
        return RerankModel(config, device)
    return EmbeddingModel(config, device)
