"""Resolves each model's settings against its files, once, before any deployment starts."""

from dataclasses import dataclass, replace
from pathlib import Path

import octavo
from octavo import fingerprint
from octavo.config.generation_defaults import GenerationDefaults, merge_defaults
from octavo.config.settings import Settings
from octavo.engine.startup.backend_selection import NO_KV_TRANSFER, choose_backend
from octavo.errors import StartupError
from octavo.models.config import token_ids
from octavo.models.loader.source import TOKENIZER_FILES, ModelSource, read_json
from octavo.models.lora.config import pin_adapter
from octavo.models.pooling.config import EmbeddingConfig, read_embedding_config
from octavo.tokenizer.template_file import read_template


@dataclass(frozen=True)
class ServedModel:
    """What every deployment needs to know about one served model."""

    name: str
    source: ModelSource
    context_length: int
    eos_token_ids: frozenset[int]
    defaults: GenerationDefaults
    chat_template: str | None  # None for the model's own
    fingerprint: str  # a hash of everything outside the generators that can change an answer
    vocabulary: str  # a hash of the tokenizer's files, which give the ids their meaning
    quantization: str  # as asked for, or as the checkpoint is stored
    adapters: dict[str, ModelSource]
    draft: ModelSource | None


def resolve(settings: Settings) -> ServedModel:
    """Pins the model's revision, reads its config and tokenizer files, and checks the settings."""
    template = read_template(settings.chat_template) if settings.chat_template else None
    source = settings.source.pinned()
    folder = source.folder()
    draft = settings.source_of(settings.draft_model).pinned() if settings.draft_model else None
    plan = choose_backend(settings.engine_config(source=source, draft_model=draft))
    if draft:
        _check_same_tokens(folder, draft)
    if len(settings.pools) > 1 and not plan.supports_kv_transfer:
        raise StartupError(NO_KV_TRANSFER)
    path = Path(folder, "generation_config.json")
    generation = read_json(path, optional=True)
    defaults = merge_defaults(path, generation, settings.override_generation_config)
    context_length = plan.context_length
    eos_token_ids = frozenset(plan.eos_token_ids + token_ids(generation.get("eos_token_id")))
    limit = min(settings.max_tokens_limit or context_length, context_length)
    files = (file for pattern in TOKENIZER_FILES for file in folder.glob(pattern) if file.is_file())
    vocabulary = fingerprint.of_files(files)
    text_side = vocabulary, template, defaults.model_dump(), sorted(eos_token_ids)
    return ServedModel(
        name=settings.name,
        source=source,
        context_length=context_length,
        eos_token_ids=eos_token_ids,
        defaults=defaults,
        chat_template=template,
        fingerprint=fingerprint.digest(octavo.__version__, text_side, context_length, limit),
        vocabulary=vocabulary,
        quantization=plan.quantization,
        adapters={
            name: pin_adapter(name, settings.source_of(path))
            for name, path in settings.lora_modules.items()
        },
        draft=draft,
    )


def resolve_embedding(settings: Settings) -> EmbeddingConfig | None:
    """Returns the config of `settings.embedding_model`, or None if there is no such model."""
    if not (name := settings.embedding_model):
        return None
    source = replace(settings.source_of(name), trust_remote_code=settings.trust_remote_code)
    config = read_embedding_config(name, source)
    if any(name in (own.name, *own.lora_modules) for own in settings.each_model()):
        raise StartupError(f"the embedding model's name {name!r} is a chat model's or an adapter's")
    return config


def _check_same_tokens(folder: Path, draft: ModelSource) -> None:
    """Refuses a draft model with another vocabulary, since every draft token would be rejected."""
    files = [place / "tokenizer.json" for place in (folder, draft.folder())]
    if all(file.is_file() for file in files):
        ours, its = (read_json(file).get("model", {}).get("vocab") for file in files)
        if ours != its:
            raise StartupError(f"the draft model {draft.model!r} has another tokenizer")
