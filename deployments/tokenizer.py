"""Prompts to token ids, for every model."""

from deployments.model_cache import Loaded
from deployments.replica_setup import set_up_replica
from octavo import machine
from octavo.config.served_model import ServedModel
from octavo.errors import RequestError
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.tokenizer_pool import TokenizerPool
from octavo.tokenizer.types import Encoded, EncodeJob
from octavo.tokenizer.vocabulary import keep_torch_out


class Tokenizer:
    def __init__(self, models: list[ServedModel]) -> None:
        set_up_replica()
        keep_torch_out()
        machine.prepare_threads()
        self._lanes = Loaded({model.fingerprint: _load(model) for model in models})

    async def ping(self) -> None:
        """Does nothing. `/health` calls it to detect a frozen replica."""

    async def __call__(
        self, model: ServedModel, jobs: list[EncodeJob]
    ) -> list[Encoded] | RequestError:
        return await (await self._of(model)).encode(jobs)

    async def detokenize(self, model: ServedModel, ids: list[int]) -> str | RequestError:
        return await (await self._of(model)).detokenize(ids)

    async def _of(self, model: ServedModel) -> TokenizerPool:
        return await self._lanes.get(model.fingerprint, lambda: _load(model))


def _load(model: ServedModel) -> TokenizerPool:
    tokenizer = load_tokenizer(model.source.folder(), model.source.trust_remote_code)
    encoder = PromptTokenizer(tokenizer, model.context_length, model.chat_template)
    encoder.warm_up()
    return TokenizerPool(encoder)
