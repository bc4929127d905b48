"""Prompts to token ids."""

from octavo import machine
from octavo.errors import RequestError
from octavo.served import ServedModel
from octavo.text.encoder import Encoder
from octavo.text.lanes import Lanes
from octavo.text.prompts import Encoded, EncodeJob
from octavo.text.vocabulary import keep_torch_out, load_tokenizer


class Tokenizer:
    def __init__(self, model: ServedModel) -> None:
        keep_torch_out()
        tokenizer = load_tokenizer(model.source.folder())
        encoder = Encoder(tokenizer, model.context_length, model.chat_template)
        encoder.warm_up()
        machine.prepare_threads()
        self._lanes = Lanes(encoder)

    async def __call__(self, jobs: list[EncodeJob]) -> list[Encoded] | RequestError:
        return await self._lanes.encode(jobs)

    async def detokenize(self, ids: list[int]) -> str | RequestError:
        return await self._lanes.detokenize(ids)
