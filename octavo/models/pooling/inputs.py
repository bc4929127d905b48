"""Tokenizes an embedding model's inputs, and groups them by length so that little is padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from octavo.errors import RequestError, StartupError
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.models.pooling.config import EmbeddingConfig


class EmbedInput(NamedTuple):
    """One input to embed, as token ids."""

    ids: list[int]
    unpooled: int = 0  # leading tokens, of a prompt that the model leaves out of the pooling
    type_ids: list[int] | None = None  # of a pair, for a model that tells its two texts apart so


class Pair(NamedTuple):
    """A reranker's input."""

    query: str
    document: str
    instruction: str | None = None  # says what counts as relevant, to a model that takes one
    max_document_tokens: int | None = None

    @property
    def characters(self) -> int:
        return len(self.query) + len(self.document) + len(self.instruction or "")


class TokenizeJob(NamedTuple):
    """Some of a request's inputs, to tokenize: texts or token ids, or a reranker's pairs."""

    inputs: Sequence[str | list[int] | Pair]
    first: int = 0  # the index of the first input in its request, for error messages
    truncate_to: int | None = None


class EmbedJob(NamedTuple):
    """Inputs for an embedder to embed. With `dimensions`, their vectors are cut to that size."""

    inputs: list[EmbedInput]
    dimensions: int | None = None


def group_by_length(inputs: Sequence[EmbedInput], max_tokens: int) -> Iterator[list[int]]:
    """Yields batches of indices into `inputs`, longest first.

    With its padding, a batch has at most `max_tokens` tokens, unless it is a single input. At most
    half of it is padding.
    """
    group: list[int] = []
    for index in sorted(range(len(inputs)), key=lambda index: -len(inputs[index].ids)):
        longest = len(inputs[group[0]].ids) if group else 0
        if longest * (len(group) + 1) > max_tokens or 2 * len(inputs[index].ids) < longest:
            yield group
            group = []
        group.append(index)
    if group:
        yield group


class InputTokenizer:
    """Turns a `TokenizeJob` into token ids, or returns the error of its first bad input.

    A text gets the model's prompt and its special tokens. Token ids are taken as they are.
    """

    def __init__(self, config: EmbeddingConfig) -> None:
        from tokenizers import normalizers

        folder, self._config = config.folder(), config
        tokenizer = load_tokenizer(folder, config.source.trust_remote_code)
        self._backend = backend = tokenizer.backend_tokenizer
        if config.lower_case:
            steps = normalizers.Lowercase(), backend.normalizer
            backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        sample = backend.encode("a")
        if any(sample.type_ids) and "token_type_ids" in tokenizer.model_input_names:
            raise StartupError(f"the tokenizer in {folder} sets token_type_ids: it is unsupported")
        # How many special tokens the tokenizer puts before and after a text.
        added = sample.special_tokens_mask
        self._leading, self._trailing = added.index(0), added[::-1].index(0)
        self._truncates_left = tokenizer.truncation_side == "left"
        self._vocab_size = max(backend.get_vocab().values()) + 1
        self._unpooled = 0
        if config.prompt and not config.pools_prompt:
            ids = backend.encode(config.prompt).ids
            self._unpooled = len(ids) - 1 if ids[-1] in tokenizer.all_special_ids else len(ids)
        self.pad: int = tokenizer.pad_token_id or 0

    def __call__(self, job: TokenizeJob) -> list[EmbedInput] | RequestError:
        try:
            return [
                self._tokenize(given, f"input[{index}]", job.truncate_to)
                for index, given in enumerate(job.inputs, job.first)
            ]
        except RequestError as error:
            return error

    def _tokenize(
        self, given: str | list[int] | Pair, field: str, truncate_to: int | None
    ) -> EmbedInput:
        assert not isinstance(given, Pair)
        if isinstance(given, str):
            # Only the batch form releases the GIL.
            (encoding,) = self._backend.encode_batch_fast([self._config.prompt + given])
            tokenized = EmbedInput(self._truncate(encoding.ids, truncate_to), self._unpooled)
        elif min(given) < 0 or max(given) >= self._vocab_size:
            raise RequestError(f"{field} has a token id outside 0 to {self._vocab_size - 1}", field)
        else:
            tokenized = EmbedInput(given[:truncate_to])
        if len(tokenized.ids) <= tokenized.unpooled:
            raise RequestError(f"{field} yields no token", field)
        if len(tokenized.ids) > (limit := self._config.context_length):
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but {field} has "
                f"{len(tokenized.ids)}. Shorten it, or set truncate_prompt_tokens to -1.",
                field,
                "context_length_exceeded",
            )
        return tokenized

    def _truncate(self, ids: list[int], length: int | None) -> list[int]:
        """Truncates a text's ids to `length`, keeping the special tokens at both ends."""
        if length is None or len(ids) <= length:
            return ids
        if length <= (added := self._leading + self._trailing):
            field = "truncate_prompt_tokens"
            raise RequestError(f"{field}: the model's special tokens alone take {added}", field)
        start = self._leading if self._truncates_left else length - self._trailing
        return ids[:start] + ids[start + len(ids) - length :]
