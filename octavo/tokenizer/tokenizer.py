"""Prompts and conversations to token ids."""

import contextlib
import functools
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from octavo.errors import RequestError, TooLargeError, context_exceeded
from octavo.tokenizer.chat_formats import THINK
from octavo.tokenizer.chat_template import Chat
from octavo.tokenizer.control_tokens import ControlTokens
from octavo.tokenizer.detokenizer import DecodeJob, DecodeState, decode
from octavo.tokenizer.grammar.compiler import GrammarJob
from octavo.tokenizer.template_file import CHATML, CHATML_END
from octavo.tokenizer.tool_parser import Syntax, Thought
from octavo.tokenizer.types import Conversation, Echo, Encoded, EncodeJob, field_of
from octavo.tokenizer.vocabulary import TokenBytes

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_LONGEST_TEXT = 8 << 20  # tokenising takes over 100 bytes for each
_ENDING_TOKENS = 12  # of a prompt, enough for a tag and the white space after it


class PromptTokenizer:
    def __init__(
        self, tokenizer: "TokenizersBackend", context_length: int, chat_template: str | None = None
    ) -> None:
        self._tokenizer, self._context_length = tokenizer, context_length
        self._template, self._chat = chat_template, Chat(tokenizer, chat_template)
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._bytes = TokenBytes(self._backend, "all")
        vocabulary = self._backend.get_vocab()
        self._longest_token, self._size = max(map(len, vocabulary)), max(vocabulary.values()) + 1
        self._controls = ControlTokens(self._backend, self._chat.structure())
        self._bad_words = functools.lru_cache(8)(self._encode_bad_words)  # for a list of prompts

    def __call__(self, job: EncodeJob) -> Encoded:
        """All but the grammar."""
        prompt = job.prompt
        thought: Thought = "none"
        if isinstance(prompt, Conversation):
            ids, thought = self._encode_conversation(prompt, job)
        elif isinstance(prompt, str):
            ids = self._encode(self._backend, prompt, job)
        else:
            ids = prompt
        if not job.answered:
            pieces = [str(self._backend.id_to_token(t)) for t in ids] if job.pieces else None
            return Encoded(ids, pieces=pieces)
        if not ids:
            raise RequestError(f"{field_of(prompt)} yields no token", field_of(prompt))
        if len(ids) >= self._context_length:
            raise context_exceeded(field_of(prompt), len(ids), self._context_length)
        # A model that was not trained on ChatML has no end-of-text token for its turns.
        chatml = self._template == CHATML and isinstance(prompt, Conversation)
        chatml_end = self._controls.ids.get(CHATML_END) if chatml else None
        ends = self._tokenizer.eos_token_id, chatml_end
        return Encoded(
            ids,
            frozenset(token for token in ends if token is not None),
            (CHATML_END,) if chatml and chatml_end is None else (),
            syntax=Syntax(thought) if isinstance(prompt, Conversation) else None,
            echo=self._echo(job, ids) if job.echo else None,
            bad_words=self._bad_words(job.bad_words),
            opens_thought=self._opens_thought(ids),
        )

    def text_of(self, ids: list[int]) -> str:
        self._check_ids(ids, "tokens")
        text: str = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def warm_up(self) -> None:
        """Compiles the chat template, if there is one."""
        with contextlib.suppress(RequestError):
            self(EncodeJob(Conversation([{"role": "user", "content": "Hello"}])))

    def grammar_job(self, job: EncodeJob, encoded: Encoded) -> GrammarJob | None:
        tools = job.prompt.tools if isinstance(job.prompt, Conversation) else None
        if not (job.answered and (job.shape or tools)):
            return None
        thought = encoded.syntax.thought if encoded.syntax else "none"
        if thought == "optional" and not self._chat.thinks:
            thought = "none"
        return GrammarJob(job.shape, tools, self._chat.calls, thought)

    def _encode_bad_words(self, words: tuple[str, ...]) -> frozenset[tuple[int, ...]]:
        """As in vLLM, each word is banned with a space before it and without."""
        texts = [space + (word.lstrip() or word) for word in words for space in ("", " ")]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        if not all(encoding.ids for encoding in encodings):
            raise RequestError("bad_words has a word that yields no token", "bad_words")
        return frozenset(tuple(encoding.ids) for encoding in encodings)

    def _opens_thought(self, ids: list[int]) -> bool:
        ending = (self._bytes[t] for t in ids[-_ENDING_TOKENS:] if 0 <= t < self._size)
        return b"".join(ending).rstrip().endswith(THINK.encode())

    def _echo(self, job: EncodeJob, ids: list[int]) -> Echo:
        prompt = job.prompt
        if isinstance(prompt, Conversation) and prompt.ending == "continued":
            return Echo(prompt.messages[-1]["content"])
        if isinstance(prompt, str):
            (encoding,) = self._backend.encode_batch([prompt], add_special_tokens=_adds(job))
            return Echo(prompt, [start for start, _ in encoding.offsets])
        self._check_ids(ids, field_of(prompt))
        decoded = decode(self._bytes, DecodeJob(ids, DecodeState(), (), True))
        return Echo(decoded.text, decoded.offsets)

    def _check_ids(self, ids: list[int], field: str) -> None:
        if ids and (min(ids) < 0 or max(ids) >= self._size):
            raise RequestError(f"{field} has a token id outside 0 to {self._size - 1}", field)

    def _encode_conversation(
        self, conversation: Conversation, job: EncodeJob
    ) -> tuple[list[int], Thought]:
        """Only the template writes control tokens. Typed by a client, they are ordinary text."""
        hidden = self._controls.hide(conversation)
        text = self._chat.render(hidden)
        thought = self._chat.thought(conversation, text)
        if hidden == conversation:
            return self._encode(self._backend, text, job), thought
        return self._controls.encode(text, functools.partial(self._encode, job=job)), thought

    def _encode(self, tokenizer: Tokenizer, text: str, job: EncodeJob) -> list[int]:
        # Tokenising megabytes only to refuse them would take seconds and gigabytes.
        if job.answered and (least := len(text) // self._longest_token) >= self._context_length:
            raise context_exceeded(field_of(job.prompt), least, self._context_length, exact=False)
        if len(text) > _LONGEST_TEXT:
            field = field_of(job.prompt)
            raise TooLargeError(f"{field} has over {_LONGEST_TEXT:,} characters", field)
        # Only the batch form releases the GIL.
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=_adds(job))
        ids: list[int] = encoding.ids
        return ids


def _adds(job: EncodeJob) -> bool:
    """A template writes its own special tokens."""
    asked = job.add_special_tokens
    return isinstance(job.prompt, str) if asked is None else asked
