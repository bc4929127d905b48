"""Tokenizes prompts and conversations, and checks that they fit the model's context."""

import contextlib
import functools
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from octavo.errors import RequestError, TooLargeError, context_exceeded
from octavo.tokenizer import image_tokens
from octavo.tokenizer.chat_template import ChatTemplate
from octavo.tokenizer.control_tokens import ControlTokens
from octavo.tokenizer.detokenizer import DecodeJob, DecodeState, decode
from octavo.tokenizer.grammar.compiler import GrammarJob
from octavo.tokenizer.template_file import CHATML, CHATML_END
from octavo.tokenizer.types import Conversation, Echo, Encoded, EncodeJob, OutputSyntax
from octavo.tokenizer.vocabulary import TokenBytes

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_MAX_CHARACTERS = 8 << 20  # tokenizing takes over 100 bytes of memory for each
_ENDING_TOKENS = 12  # of a prompt, enough for a tag like <think> and the white space after it


class PromptTokenizer:
    """Encodes prompts for one model. Its calls block, so `TokenizerPool` runs them on threads."""

    def __init__(
        self, tokenizer: "TokenizersBackend", context_length: int, chat_template: str | None = None
    ) -> None:
        self._tokenizer, self._context_length = tokenizer, context_length
        self._chat = ChatTemplate(tokenizer, chat_template)
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._bytes = TokenBytes(self._backend, "all")
        vocabulary = self._backend.get_vocab()
        self._longest_token = max(map(len, vocabulary))
        self._vocab_size = max(vocabulary.values()) + 1
        self._controls = ControlTokens(self._backend, self._chat)
        self._bad_words = functools.lru_cache(8)(self._encode_bad_words)  # for a list of prompts

    def __call__(self, job: EncodeJob) -> Encoded:
        """Encodes a prompt, without the grammar: `grammar_job` describes that."""
        prompt, field, syntax = job.prompt, job.field, None
        image_starts: tuple[int, ...] = ()
        if isinstance(prompt, Conversation):
            ids, syntax = self._encode_conversation(prompt, job)
            if layouts := list(prompt.layouts.values()):
                token = self._backend.token_to_id(layouts[0].token)
                ids, image_starts = image_tokens.expand_ids(ids, token, layouts)
        elif isinstance(prompt, str):
            ids = self._encode(self._backend, prompt, job)
        else:
            ids = prompt
        if not job.for_generation:
            names = map(str, map(self._backend.id_to_token, ids))
            return Encoded(ids, token_strs=list(names) if job.return_token_strs else None)
        if not ids:
            raise RequestError(f"{field} yields no token", field)
        if len(ids) >= self._context_length:
            raise context_exceeded(field, len(ids), self._context_length)
        # A model that was not trained on ChatML has no end-of-text token for its turns.
        chatml = self._chat.override == CHATML and isinstance(prompt, Conversation)
        chatml_end = self._controls.ids.get(CHATML_END) if chatml else None
        after_calls = self._chat.tool_call_format.end_token if syntax else None
        ends = self._tokenizer.eos_token_id, chatml_end, self._controls.ids.get(after_calls or "")
        return Encoded(
            ids,
            frozenset(token for token in ends if token is not None),
            (CHATML_END,) if chatml and chatml_end is None else (),
            syntax=syntax,
            echo=self._echo(job, ids) if job.echo else None,
            bad_words=self._bad_words(job.bad_words),
            image_starts=image_starts,
            opens_reasoning=self._opens_reasoning(ids),
            reasoning_format=self._chat.reasoning_format,
        )

    def decode(self, ids: list[int]) -> str:
        """Returns the text of a whole list of ids, with its special tokens."""
        self._check_ids(ids, "tokens")
        text: str = self._backend.decode_batch([ids], skip_special_tokens=False)[0]
        return text

    def warm_up(self) -> None:
        """Runs the chat template's probes, so that the first request does not wait for them."""
        with contextlib.suppress(RequestError):
            self(EncodeJob(Conversation([{"role": "user", "content": "Hello"}])))

    def grammar_job(self, job: EncodeJob, encoded: Encoded) -> GrammarJob | None:
        """Describes the grammar that the answer needs, if it has tools or structured output."""
        tools = job.prompt.tools if isinstance(job.prompt, Conversation) else None
        if not (job.for_generation and (job.structured_output or tools)):
            return None
        syntax = encoded.syntax or OutputSyntax()
        # Reasoning would be a way out of the grammar for a model that was never trained to reason.
        if syntax.reasoning == "optional" and not self._chat.has_reasoning:
            syntax = OutputSyntax()
        return GrammarJob(job.structured_output, tools, self._chat.tool_call_format, syntax)

    def _encode_bad_words(self, words: tuple[str, ...]) -> frozenset[tuple[int, ...]]:
        """Tokenizes each word with a space before it and without, since vLLM bans both."""
        texts = [space + (word.lstrip() or word) for word in words for space in ("", " ")]
        encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        if not all(encoding.ids for encoding in encodings):
            raise RequestError("bad_words has a word that yields no token", "bad_words")
        return frozenset(tuple(encoding.ids) for encoding in encodings)

    def _opens_reasoning(self, ids: list[int]) -> bool:
        """Tells whether the prompt ends with the tag that starts reasoning, such as <think>."""
        ending = (self._bytes[t] for t in ids[-_ENDING_TOKENS:] if 0 <= t < self._vocab_size)
        return b"".join(ending).rstrip().endswith(self._chat.reasoning_format.start.encode())

    def _echo(self, job: EncodeJob, ids: list[int]) -> Echo:
        """Returns the text to echo: the prompt, or only the message that is being continued."""
        prompt = job.prompt
        if isinstance(prompt, Conversation) and prompt.ending == "continued":
            return Echo(prompt.messages[-1]["content"])
        if isinstance(prompt, str):
            (encoding,) = self._backend.encode_batch([prompt], add_special_tokens=job.adds_special)
            return Echo(prompt, [start for start, _ in encoding.offsets])
        self._check_ids(ids, job.field)
        decoded = decode(self._bytes, DecodeJob(ids, DecodeState(), stops=(), final=True))
        return Echo(decoded.text, decoded.offsets)

    def _check_ids(self, ids: list[int], field: str) -> None:
        if ids and (min(ids) < 0 or max(ids) >= self._vocab_size):
            raise RequestError(f"{field} has a token id outside 0 to {self._vocab_size - 1}", field)

    def _encode_conversation(
        self, conversation: Conversation, job: EncodeJob
    ) -> tuple[list[int], OutputSyntax]:
        """Renders and tokenizes a conversation. Control tokens that it contains become text."""
        hidden = self._controls.hide(conversation)
        text = self._chat.render(hidden)
        if conversation.layouts:
            text = image_tokens.expand_text(text, list(conversation.layouts.values()))
        syntax = self._chat.output_syntax(conversation, text)
        if hidden == conversation:
            return self._encode(self._backend, text, job), syntax
        return self._controls.encode(text, functools.partial(self._encode, job=job)), syntax

    def _encode(self, tokenizer: Tokenizer, text: str, job: EncodeJob) -> list[int]:
        # Tokenizing megabytes only to refuse them would take seconds and gigabytes.
        field, min_tokens = job.field, len(text) // self._longest_token
        if job.for_generation and min_tokens >= self._context_length:
            raise context_exceeded(field, min_tokens, self._context_length, exact=False)
        if len(text) > _MAX_CHARACTERS:
            raise TooLargeError(f"{field} has over {_MAX_CHARACTERS:,} characters", field)
        # Only the batch form releases the GIL.
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=job.adds_special)
        ids: list[int] = encoding.ids
        return ids
