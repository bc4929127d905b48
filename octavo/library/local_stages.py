"""One model's stages in this process: what the deployments are to a server."""

import asyncio
import functools
import gc
from collections.abc import AsyncGenerator

import torch

from octavo import machine
from octavo.config.model_version import ModelVersion, first_version
from octavo.config.served_model import ServedModel
from octavo.config.settings import Settings
from octavo.engine.core import Engine
from octavo.engine.live_weights import StagedWeights
from octavo.engine.startup.resolution import resolve_device, threads_of
from octavo.engine.types import Ack, Output, Request
from octavo.errors import RequestError
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.models.vision.types import ImageEmbeddings, ImageJob, ImageLayout
from octavo.replica.engine_replica import EngineReplica
from octavo.replica.image_encoder import ImageEncoder
from octavo.replica.model_hashes import ModelHashes
from octavo.replica.startup import start_engine
from octavo.tokenizer.detokenizer import Decoded, DecodeJob, IncrementalDetokenizer
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.tokenizer_pool import TokenizerPool
from octavo.tokenizer.types import Encoded, EncodeJob
from octavo.tokenizer.vocabulary import GrammarVocabulary

_NAME = "local"  # of the one replica, and of its one caller


class LocalStages:
    """The front end's `Stages`, `ImageEncoders` and `Generators`, as plain calls.

    `load` may run on any thread. Use all else from one event loop.
    """

    def __init__(self, model: ServedModel, settings: Settings) -> None:
        self._model, self._settings, source = model, settings, model.source
        self._config = resolve_device(model.engine_config(settings, device=settings.device))
        machine.prepare_threads()
        tokenizer = load_tokenizer(source.folder(), source.trust_remote_code)
        prompts = PromptTokenizer(tokenizer, model.context_length, model.chat_template)
        self._tokenizers = TokenizerPool(prompts)
        self._decoder = IncrementalDetokenizer(tokenizer.backend_tokenizer)
        self.version = first_version(settings)
        self._replica: EngineReplica | None = None
        self._images: ImageEncoder | None = None
        self._kept: tuple[str, StagedWeights] | None = None  # updated weights, while it sleeps
        self.on_death = lambda: None

    @property
    def is_running(self) -> bool:
        return self._replica is not None

    @property
    def replica(self) -> EngineReplica:
        if not self._replica:
            raise RequestError("The engine is asleep: call wake_up first.", code="asleep")
        return self._replica

    def load(self) -> tuple[Engine, ModelHashes, ImageEncoder | None]:
        """Loads the model, for `start`. A vision tower comes first: the KV cache takes the rest."""
        config, vision = self._config, self._model.vision
        images = ImageEncoder(vision, config.device, threads_of(config)) if vision else None
        config.source.weight_files(progress=True)
        return *start_engine(config, self._settings, None, lambda: None), images

    async def start(self, engine: Engine, hashes: ModelHashes, images: ImageEncoder | None) -> None:
        """Runs a loaded engine, with the weights and adapters that the last one had."""
        source, event_loop = self._model.source, asyncio.get_running_loop()

        def on_death() -> None:
            event_loop.call_soon_threadsafe(self.on_death)

        vocabulary = functools.partial(GrammarVocabulary, source.folder(), source.trust_remote_code)
        parts = engine, self._config, self._settings, vocabulary, _NAME, hashes
        replica = EngineReplica(*parts, admit=self._admit, on_death=on_death)
        replica.updater.folders, replica.updater.staged = None, self._kept
        if error := await replica.updater.update_to(self.version):
            replica.loop.stop()
            raise error
        self._replica, self._images, self._kept = replica, images, None

    async def stop(self, keep_weights: bool) -> None:
        """Ends the engine and frees its memory. Weights from an update may move to the host."""
        if self._replica:
            if keep_weights and self.version.weights and self._replica.engine.weights:
                self._kept = (
                    self.version.weights.content_hash,
                    self._replica.engine.weights.snapshot(),
                )
            self._replica.loop.stop()
        self._replica = self._images = None
        self._kept = self._kept if keep_weights else None
        gc.collect()
        torch.cuda.empty_cache()
        machine.return_freed_memory()

    async def _admit(self, requests: list[Request]) -> RequestError | None:
        return self.replica.intake.submit([requests])[0]

    # ---- Stages

    async def encode(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError:
        return await self._tokenizers.encode(jobs)

    async def detokenize(self, ids: list[int]) -> str | RequestError:
        return await self._tokenizers.detokenize(ids)

    def generate(self, requests: list[Request]) -> AsyncGenerator[Ack | list[Output], None]:
        return self.replica.output_streams.generate(_NAME, requests)

    def abort(self, ids: list[str]) -> None:
        if self._replica:
            self._replica.intake.abort(ids)

    async def decode(self, jobs: list[DecodeJob]) -> list[Decoded]:
        return list(map(self._decoder, jobs))

    async def failed(self, stage: str) -> bool:
        return False

    # ---- ImageEncoders

    async def layout(self, job: ImageJob) -> ImageLayout:
        assert self._images
        return await self._images.layout(job)

    async def embed(self, job: ImageJob) -> ImageEmbeddings:
        assert self._images
        return await self._images.embed(job)

    # ---- Generators

    async def stage(self, folder: str, adapter: str | None) -> str:
        return await self.replica.updater.stage(folder, adapter)

    async def commit(self, old: ModelVersion, new: ModelVersion) -> bool:
        if is_latest := old is self.version:
            self.version = new
        return is_latest

    async def update_all(self, adapter: str | None) -> str:
        if error := await self.replica.updater.update_to(self.version):
            raise error
        return self.replica.updater.hashes.fingerprint(adapter)

    async def reset_prefix_cache(self) -> None:
        await self.replica.updater.reset_prefix_cache()
