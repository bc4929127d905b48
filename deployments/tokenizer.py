"""The tokenizer deployment: prompts and chat messages to token ids."""

from deployments.ray_compat import set_up_replica
from octavo import machine
from octavo.config.served_model import ServedModel
from octavo.errors import RequestError
from octavo.models.loader.tokenizer import keep_torch_out, load_tokenizer
from octavo.replica.model_cache import ModelCache
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.tokenizer_pool import TokenizerPool
from octavo.tokenizer.types import Encoded, EncodeJob


class Tokenizer:
    """Applies chat templates and tokenizes, for every served model.

    It keeps nothing between calls, so any replica can take any call. A mistake in a request is
    returned as a `RequestError`, not raised.
    """

    def __init__(self, models: list[ServedModel]) -> None:
        set_up_replica()
        keep_torch_out()
        machine.prepare_threads()
        self._pools = ModelCache({model.fingerprint: _load(model) for model in models})

    async def ping(self) -> None:
        """Does nothing. `/health` calls it to detect a frozen replica."""

    async def __call__(
        self, model: ServedModel, jobs: list[EncodeJob]
    ) -> list[Encoded] | RequestError:
        return await (await self._pool_for(model)).encode(jobs)

    async def detokenize(self, model: ServedModel, ids: list[int]) -> str | RequestError:
        """Decodes a whole list of ids, for the `/detokenize` route."""
        return await (await self._pool_for(model)).detokenize(ids)

    async def _pool_for(self, model: ServedModel) -> TokenizerPool:
        return await self._pools.get(model.fingerprint, lambda: _load(model))


def _load(model: ServedModel) -> TokenizerPool:
    tokenizer = load_tokenizer(model.source.folder(), model.source.trust_remote_code)
    encoder = PromptTokenizer(tokenizer, model.context_length, model.chat_template)
    encoder.warm_up()
    return TokenizerPool(encoder)
