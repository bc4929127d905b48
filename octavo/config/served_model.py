"""Resolves each model's settings against its files, once, before any deployment starts."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import octavo
from octavo import fingerprint
from octavo.config.generation_defaults import GenerationDefaults, merge_defaults
from octavo.config.settings import Settings
from octavo.engine.config import EngineConfig
from octavo.engine.startup.backend_selection import NO_KV_TRANSFER, choose_backend
from octavo.errors import StartupError
from octavo.models.config import token_ids
from octavo.models.loader.source import TOKENIZER_FILES, ModelSource, read_json
from octavo.models.lora.config import pin_adapter
from octavo.models.pooling.config import EmbeddingConfig, read_embedding_config
from octavo.models.pooling.rerank_config import RerankConfig, detect_task, read_rerank_config
from octavo.models.vision.config import VisionConfig, read_vision_config
from octavo.tokenizer.template_file import read_template

PoolingConfig = EmbeddingConfig | RerankConfig


@dataclass(frozen=True)
class ServedModel:
    """What every deployment needs to know about one served chat model."""

    task: ClassVar[Literal["generate"]] = "generate"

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
    vision: VisionConfig | None = None  # if it takes images

    @property
    def vision_key(self) -> str:
        """Tells this model's vision encoders from any other's."""
        return fingerprint.digest(self.vision)

    def system_fingerprint(self, generator: str) -> str:
        """Joins this hash and a generator's into the value that responses carry."""
        return f"fp_{fingerprint.digest(self.fingerprint, generator)[:12]}"

    def engine_config(self, settings: Settings, **resolved: object) -> EngineConfig:
        """Returns the config of an engine for this model. `resolved` overrides any field."""
        sources = {"source": self.source, "lora_modules": self.adapters, "draft_model": self.draft}
        return settings.engine_config(
            **sources, enable_embedding_spans=bool(self.vision), **resolved
        )


def resolve_task(settings: Settings) -> Settings:
    """Returns the settings with a `task` other than `auto`, unless they list several `models`."""
    if settings.models or settings.task != "auto":
        return settings
    is_given = "model" in settings.model_fields_set
    return settings.with_task(detect_task(settings.source) if is_given else "generate")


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
    vision = None
    if plan.native and not settings.language_model_only:
        exact = settings.quantization == "none" or settings.dtype == "float32"
        vision = read_vision_config(source, exact)
    sees = [(vision.processor, vision.exact)] if vision else []
    return ServedModel(
        name=settings.name,
        source=source,
        context_length=context_length,
        eos_token_ids=eos_token_ids,
        defaults=defaults,
        chat_template=template,
        fingerprint=fingerprint.digest(octavo.__version__, text_side, context_length, limit, *sees),
        vocabulary=vocabulary,
        quantization=plan.quantization,
        adapters={
            name: pin_adapter(name, settings.source_of(path))
            for name, path in settings.lora_modules.items()
        },
        draft=draft,
        vision=vision,
    )


def resolve_pooling(settings: Settings) -> list[PoolingConfig]:
    """Returns the configs of the embedding model and of the reranker, where there is one."""
    names = {name for own in settings.each_model() for name in (own.name, *own.lora_modules)}
    configs: list[PoolingConfig] = []
    for task, (name, source, *_) in settings.pooling.items():
        configs.append(
            (read_embedding_config if task == "embed" else read_rerank_config)(name, source)
        )
        if name in names:
            raise StartupError(f"the name {name!r} is another model's or an adapter's")
        names.add(name)
    return configs


def _check_same_tokens(folder: Path, draft: ModelSource) -> None:
    """Refuses a draft model with another vocabulary, since every draft token would be rejected."""
    files = [place / "tokenizer.json" for place in (folder, draft.folder())]
    if all(file.is_file() for file in files):
        ours, its = (read_json(file).get("model", {}).get("vocab") for file in files)
        if ours != its:
            raise StartupError(f"the draft model {draft.model!r} has another tokenizer")
