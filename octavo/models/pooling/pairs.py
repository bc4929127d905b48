"""Tokenizes a reranker's pairs of a query and a document, and cuts them to the model's length."""

import functools
from collections.abc import Callable

from octavo.errors import RequestError, invalid_field
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.models.pooling.inputs import EmbedInput, Pair, TokenizeJob
from octavo.models.pooling.rerank_config import RerankConfig

# The prompt that Qwen3-Reranker was trained with.
_OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
_CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"

Encode = Callable[[str], list[int]]


class PairTokenizer:
    """Turns a `TokenizeJob` of pairs into token ids. A special token in a text stays text."""

    def __init__(self, config: RerankConfig) -> None:
        tokenizer = load_tokenizer(config.folder(), config.source.trust_remote_code)
        self._config, self._backend = config, tokenizer.backend_tokenizer
        self.pad: int = tokenizer.pad_token_id or 0
        self.yes_and_no: list[int] = tokenizer.convert_tokens_to_ids(["yes", "no"])
        self._prompt = self._encode(_OPENING), self._encode(_CLOSING)
        # A sample shows the special tokens around a pair, and the type of each of its parts.
        self._sample = self._backend.encode("a", "b")
        self._has_types = any(self._sample.type_ids)
        self._backend.encode_special_tokens = True

    def __call__(self, job: TokenizeJob) -> list[EmbedInput] | RequestError:
        length = job.truncate_to or self._config.context_length
        encode = functools.cache(self._encode)  # as a rule, all pairs have one query
        join = self._in_prompt if self._config.has_prompt else self._side_by_side
        try:
            return [join(pair, length, encode) for pair in job.inputs if isinstance(pair, Pair)]
        except RequestError as error:
            return error

    def _encode(self, text: str) -> list[int]:
        # Only the batch form releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _in_prompt(self, pair: Pair, length: int, encode: Encode) -> EmbedInput:
        """Puts a pair into Qwen3-Reranker's prompt. What does not fit is cut from its end."""
        opening, closing = self._prompt
        task = f"<Instruct>: {pair.instruction or _INSTRUCTION}\n<Query>: {pair.query}\n<Document>:"
        body = encode(task) + encode(f" {pair.document}")[: pair.max_document_tokens]
        room = _room_in(length, len(opening) + len(closing))
        return EmbedInput(opening + body[:room] + closing)

    def _side_by_side(self, pair: Pair, length: int, encode: Encode) -> EmbedInput:
        """Joins a pair for a cross-encoder. The longer text is cut first, as in transformers."""
        sample = self._sample
        texts = [encode(pair.query), encode(pair.document)[: pair.max_document_tokens]]
        room = _room_in(length, sample.sequence_ids.count(None))
        shorter = 1 if len(texts[0]) > len(texts[1]) else 0
        if len(texts[0]) + len(texts[1]) > room:
            texts[shorter] = texts[shorter][: room // 2]
            texts[1 - shorter] = texts[1 - shorter][: room - len(texts[shorter])]
        ids: list[int] = []
        types: list[int] = []
        for token, kind, text in zip(sample.ids, sample.type_ids, sample.sequence_ids, strict=True):
            part = [token] if text is None else texts[text]
            ids, types = ids + part, types + [kind] * len(part)
            if text is not None:
                texts[text] = []  # the sample's letter may be several tokens
        return EmbedInput(ids, type_ids=types if self._has_types else None)


def _room_in(length: int, added: int) -> int:
    if length <= added:
        raise invalid_field("truncate_prompt_tokens", f"the model's own tokens alone take {added}")
    return length - added
