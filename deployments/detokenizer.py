"""The detokenizer deployment: token ids to text, for many streams of one model in one call."""

from deployments.ray_compat import set_up_replica
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tokenizer import keep_torch_out, load_tokenizer
from octavo.replica.model_cache import ModelCache
from octavo.tokenizer.detokenizer import Decoded, DecodeJob, IncrementalDetokenizer


class Detokenizer:
    """Decodes token ids for every served model.

    It keeps nothing between calls, so any replica can take any call.
    """

    def __init__(self, sources: list[ModelSource]) -> None:
        set_up_replica()
        keep_torch_out()
        self._decoders = ModelCache({source: _load(source) for source in set(sources)})

    async def ping(self) -> None:
        """Does nothing. `/health` calls it to detect a frozen replica."""

    async def __call__(self, source: ModelSource, jobs: list[DecodeJob]) -> list[Decoded]:
        decode = await self._decoders.get(source, lambda: _load(source))
        return [decode(job) for job in jobs]


def _load(source: ModelSource) -> IncrementalDetokenizer:
    tokenizer = load_tokenizer(source.folder(), source.trust_remote_code)
    return IncrementalDetokenizer(tokenizer.backend_tokenizer)
