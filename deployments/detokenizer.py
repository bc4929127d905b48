"""The detokenizer deployment: token ids to text, for many streams of one model in one call."""

from deployments.handles.methods import DECODE
from deployments.rpc_replica import RpcReplica
from octavo.config.served_model import ServedModel
from octavo.models.loader.tokenizer import keep_torch_out, load_tokenizer
from octavo.replica.model_cache import ModelCache
from octavo.tokenizer.detokenizer import Decoded, DecodeJob, IncrementalDetokenizer


class Detokenizer(RpcReplica):
    """Decodes token ids for every served model.

    It keeps nothing between calls, so any replica can take any call. RPC serves the models that it
    started with, and a call through a Serve handle brings its model along.
    """

    def __init__(self, models: list[ServedModel]) -> None:
        super().__init__()
        keep_torch_out()
        distinct = {model.vocabulary: model for model in models}
        self._own_decoders = {vocabulary: _load(model) for vocabulary, model in distinct.items()}
        self._decoders = ModelCache(self._own_decoders)
        self.metadata = dict.fromkeys(distinct, True)
        self.rpc.unary(DECODE, self._decode)

    async def __call__(self, model: ServedModel, jobs: list[DecodeJob]) -> list[Decoded]:
        return list(map(await self._decoders.get(model.vocabulary, lambda: _load(model)), jobs))

    async def _decode(self, argument: tuple[str, list[DecodeJob]]) -> list[Decoded]:
        vocabulary, jobs = argument
        return list(map(self._own_decoders[vocabulary], jobs))


def _load(model: ServedModel) -> IncrementalDetokenizer:
    tokenizer = load_tokenizer(model.source.folder(), model.source.trust_remote_code)
    return IncrementalDetokenizer(tokenizer.backend_tokenizer)
