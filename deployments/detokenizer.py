"""Token ids to text, for many streams in one call."""

from octavo.served import ServedModel
from octavo.text.decoder import Decoded, DecodeJob, decode
from octavo.text.vocabulary import TokenBytes, keep_torch_out, load_tokenizer


class Detokenizer:
    def __init__(self, model: ServedModel) -> None:
        keep_torch_out()
        self._bytes = TokenBytes(load_tokenizer(model.source.folder()).backend_tokenizer)

    async def __call__(self, jobs: list[DecodeJob]) -> list[Decoded]:
        return [decode(self._bytes, job) for job in jobs]
