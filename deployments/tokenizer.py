"""Prompts to token ids."""

import asyncio

from octavo.errors import RequestError
from octavo.served import ServedModel
from octavo.text.encoder import Encoded, Encoder, Prompt
from octavo.text.vocabulary import keep_torch_out, load_tokenizer


class Tokenizer:
    def __init__(self, model: ServedModel) -> None:
        keep_torch_out()
        tokenizer = load_tokenizer(model.source.folder())
        self._encode = Encoder(tokenizer, model.context_length, model.chat_template)
        self._encode.warm_up()

    async def __call__(self, prompt: Prompt) -> Encoded | RequestError:
        try:
            return await asyncio.to_thread(self._encode, prompt)
        except RequestError as error:
            return error
