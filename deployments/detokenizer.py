"""Token ids to text, for many streams of one model in one call."""

from deployments.model_cache import Loaded
from deployments.replica_setup import set_up_replica
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.tokenizer.detokenizer import Decoded, DecodeJob, IncrementalDetokenizer
from octavo.tokenizer.vocabulary import keep_torch_out


class Detokenizer:
    def __init__(self, sources: list[ModelSource]) -> None:
        set_up_replica()
        keep_torch_out()
        self._decoders = Loaded({source: _load(source) for source in set(sources)})

    async def ping(self) -> None:
        """Does nothing. `/health` calls it to detect a frozen replica."""

    async def __call__(self, source: ModelSource, jobs: list[DecodeJob]) -> list[Decoded]:
        return list(map(await self._decoders.get(source, lambda: _load(source)), jobs))


def _load(source: ModelSource) -> IncrementalDetokenizer:
    return IncrementalDetokenizer(
        load_tokenizer(source.folder(), source.trust_remote_code).backend_tokenizer
    )
