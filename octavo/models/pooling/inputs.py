"""An embedding model's inputs as token ids, and how they are grouped so that little is padding."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from octavo.errors import RequestError, StartupError
from octavo.models.loader.tokenizer import load_tokenizer
from octavo.models.pooling.config import EmbeddingConfig


class Passage(NamedTuple):
    ids: list[int]
    unpooled: int = 0  # tokens at its start, of a prompt that the model leaves out of the pooling


class ReadJob(NamedTuple):
    inputs: list[str | list[int]]
    first: int = 0  # the place of the first in its request
    cut_to: int | None = None


class EmbedJob(NamedTuple):
    passages: list[Passage]
    dimensions: int | None = None


def by_length(passages: Sequence[Passage], most_tokens: int) -> Iterator[list[int]]:
    """Groups of places. Padded, each fits `most_tokens` or has one, and is under half padding."""
    group: list[int] = []
    for place in sorted(range(len(passages)), key=lambda place: -len(passages[place].ids)):
        longest = len(passages[group[0]].ids) if group else 0
        if longest * (len(group) + 1) > most_tokens or 2 * len(passages[place].ids) < longest:
            yield group
            group = []
        group.append(place)
    if group:
        yield group


class PassageReader:
    """A text gets the model's prompt and its special tokens. Ids are taken as they are."""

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
            raise StartupError(f"the tokeniser in {folder} sets token_type_ids: it is unsupported")
        added = sample.special_tokens_mask
        self._before, self._after = added.index(0), added[::-1].index(0)
        self._cuts_start = tokenizer.truncation_side == "left"
        self._size = max(backend.get_vocab().values()) + 1
        self._unpooled = 0
        if config.prompt and not config.pools_prompt:
            ids = backend.encode(config.prompt).ids
            self._unpooled = len(ids) - (ids[-1] in tokenizer.all_special_ids)
        self.pad: int = tokenizer.pad_token_id or 0

    def __call__(self, job: ReadJob) -> list[Passage] | RequestError:
        try:
            return [
                self._read(given, f"input[{place}]", job.cut_to)
                for place, given in enumerate(job.inputs, job.first)
            ]
        except RequestError as error:
            return error

    def _read(self, given: str | list[int], field: str, cut_to: int | None) -> Passage:
        if isinstance(given, str):
            # Only the batch form releases the GIL.
            (encoding,) = self._backend.encode_batch_fast([self._config.prompt + given])
            passage = Passage(self._cut(encoding.ids, cut_to), self._unpooled)
        elif min(given) < 0 or max(given) >= self._size:
            raise RequestError(f"{field} has a token id outside 0 to {self._size - 1}", field)
        else:
            passage = Passage(given[:cut_to])
        if len(passage.ids) <= passage.unpooled:
            raise RequestError(f"{field} yields no token", field)
        if len(passage.ids) > (most := self._config.context_length):
            raise RequestError(
                f"This model's maximum context length is {most} tokens, but {field} has "
                f"{len(passage.ids)}. Shorten it, or set truncate_prompt_tokens to -1.",
                field,
                "context_length_exceeded",
            )
        return passage

    def _cut(self, ids: list[int], length: int | None) -> list[int]:
        """The special tokens at both ends stay."""
        if length is None or len(ids) <= length:
            return ids
        if length <= (added := self._before + self._after):
            field = "truncate_prompt_tokens"
            raise RequestError(f"{field}: the model's special tokens alone take {added}", field)
        start = self._before if self._cuts_start else length - self._after
        return ids[:start] + ids[start + len(ids) - length :]
