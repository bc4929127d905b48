"""The tokenizer deployment: prompts and chat messages to token ids."""

from deployments.handles.methods import ENCODE
from deployments.rpc_replica import RpcReplica
from octavo import machine
from octavo.config.served_model import ServedModel
from octavo.errors import RequestError
from octavo.models.loader.tokenizer import keep_torch_out, load_tokenizer
from octavo.replica.model_cache import ModelCache
from octavo.rpc.codec import Differences, differences, from_differences
from octavo.tokenizer.tokenizer import PromptTokenizer
from octavo.tokenizer.tokenizer_pool import TokenizerPool
from octavo.tokenizer.types import Encoded, EncodeJob


class Tokenizer(RpcReplica):
    """Applies chat templates and tokenizes, for every served model.

    It keeps nothing between calls, so any replica can take any call. RPC serves the models that it
    started with. A call through a Serve handle brings its model along, and gets a mistake in the
    request back as a `RequestError` that is returned, not raised.
    """

    def __init__(self, models: list[ServedModel]) -> None:
        super().__init__()
        keep_torch_out()
        machine.prepare_threads()
        self._own_pools = {model.fingerprint: _load(model) for model in models}
        self._pools = ModelCache(self._own_pools)
        self.metadata = dict.fromkeys(self._own_pools, True)
        self.rpc.unary(ENCODE, self._encode)

    async def __call__(
        self, model: ServedModel, jobs: list[EncodeJob]
    ) -> list[Encoded] | RequestError:
        return await (await self._pool_for(model)).encode(jobs)

    async def detokenize(self, model: ServedModel, ids: list[int]) -> str | RequestError:
        """Decodes a whole list of ids, for the `/detokenize` route."""
        return await (await self._pool_for(model)).detokenize(ids)

    async def _encode(self, argument: tuple[str, Differences]) -> Differences:
        fingerprint, jobs = argument
        prompts = await self._own_pools[fingerprint].encode(from_differences(EncodeJob, jobs))
        if isinstance(prompts, RequestError):
            raise prompts
        return differences(prompts)

    async def _pool_for(self, model: ServedModel) -> TokenizerPool:
        return await self._pools.get(model.fingerprint, lambda: _load(model))


def _load(model: ServedModel) -> TokenizerPool:
    tokenizer = load_tokenizer(model.source.folder(), model.source.trust_remote_code)
    encoder = PromptTokenizer(tokenizer, model.context_length, model.chat_template)
    encoder.warm_up()
    return TokenizerPool(encoder)
