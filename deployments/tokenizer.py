"""Prompts to token ids, for every model."""

from deployments.loaded import Loaded
from deployments.replica_setup import set_up_replica
from octavo import machine
from octavo.errors import RequestError
from octavo.models.tokenizer import load_tokenizer
from octavo.served import ServedModel
from octavo.text.encoder import Encoder
from octavo.text.lanes import Lanes
from octavo.text.prompts import Encoded, EncodeJob
from octavo.text.vocabulary import keep_torch_out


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

    async def _of(self, model: ServedModel) -> Lanes:
        return await self._lanes.get(model.fingerprint, lambda: _load(model))


def _load(model: ServedModel) -> Lanes:
    tokenizer = load_tokenizer(model.source.folder(), model.source.trust_remote_code)
    encoder = Encoder(tokenizer, model.context_length, model.chat_template)
    encoder.warm_up()
    return Lanes(encoder)
