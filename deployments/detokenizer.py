"""Token ids to text, for many streams in one call."""

from octavo.served import ServedModel
from octavo.text.decoder import Decoded, DecodeJob, Decoder
from octavo.text.vocabulary import keep_torch_out, load_tokenizer


class Detokenizer:
    def __init__(self, model: ServedModel) -> None:
        keep_torch_out()
        self._decode = Decoder(load_tokenizer(model.source.folder()).backend_tokenizer)

    async def __call__(self, jobs: list[DecodeJob]) -> list[Decoded]:
        return list(map(self._decode, jobs))
