"""Reads and checks the embedding model's config, once, before any deployment starts."""

from dataclasses import replace

from octavo.config.settings import Settings
from octavo.errors import StartupError
from octavo.models.pooling.config import EmbeddingConfig, read_embedding_config


def resolve_embedding(settings: Settings) -> EmbeddingConfig | None:
    """Returns the config of `settings.embedding_model`, or None if there is no such model."""
    if not (name := settings.embedding_model):
        return None
    source = replace(settings.source_of(name), trust_remote_code=settings.trust_remote_code)
    config = read_embedding_config(name, source)
    if any(name in (own.name, *own.lora_modules) for own in settings.each_model()):
        raise StartupError(f"the embedding model's name {name!r} is a chat model's or an adapter's")
    return config
