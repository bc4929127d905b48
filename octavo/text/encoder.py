"""Prompts and conversations to token ids."""

import contextlib
import functools
import re
import secrets
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tokenizers import AddedToken, Tokenizer

from octavo.errors import RequestError
from octavo.text.chat import Chat
from octavo.text.decoder import DecodeJob, DecodeState, decode
from octavo.text.grammar import GrammarJob
from octavo.text.parser import Syntax, Thought
from octavo.text.prompts import Conversation, Echo, Encoded, EncodeJob, field_of
from octavo.text.template import CHATML, CHATML_END
from octavo.text.vocabulary import TokenBytes

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_LONGEST_TEXT = 8 << 20  # tokenising takes over 100 bytes for each


class Encoder:
    def __init__(
        self, tokenizer: "TokenizersBackend", context_length: int, chat_template: str | None = None
    ) -> None:
        self._tokenizer, self._context_length = tokenizer, context_length
        self._template, self._chat = chat_template, Chat(tokenizer, chat_template)
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._bytes = TokenBytes(self._backend, "all")
        vocabulary = self._backend.get_vocab()
        self._longest_token, self._size = max(map(len, vocabulary)), max(vocabulary.values()) + 1
        added = self._backend.get_added_tokens_decoder()
        self._specials = {token: added[token] for token in added if added[token].special}
        self._special_ids = {special.content: token for token, special in self._specials.items()}
        names = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._secret = secrets.token_hex(12)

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
            raise self._too_long(str(len(ids)), field_of(prompt))
        # A model that was not trained on ChatML has no end-of-text token for its turns.
        chatml = self._template == CHATML and isinstance(prompt, Conversation)
        ends = self._tokenizer.eos_token_id, self._special_ids.get(CHATML_END) if chatml else None
        return Encoded(
            ids,
            frozenset(token for token in ends if token is not None),
            (CHATML_END,) if chatml and CHATML_END not in self._special_ids else (),
            syntax=Syntax(thought) if isinstance(prompt, Conversation) else None,
            echo=self._echo(job, ids) if job.echo else None,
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
        """Only the template writes special tokens. Typed by a client, they are ordinary text.

        Typed ones hide behind a secret while the template runs. The template's own then get
        secret names, and the typed ones return for a tokeniser that knows only the secret names.
        """
        tools = conversation.tools
        hidden = replace(
            conversation,
            messages=self._hide(conversation.messages),
            tools=tools and replace(tools, specs=self._hide(tools.specs)),
            variables=self._hide(conversation.variables),
        )
        text = self._chat.render(hidden)
        thought = self._chat.thought(conversation, text)
        if hidden == conversation:
            return self._encode(self._backend, text, job), thought
        text = re.sub(
            self._alias("typed", r"(\d+)"),
            lambda match: self._specials[int(match[1])].content,
            self._rename(text, "real"),
        )
        literal, real_ids = self._literal
        return [real_ids.get(token, token) for token in self._encode(literal, text, job)], thought

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._rename(value, "typed")
        if isinstance(value, dict):
            return {self._hide(key): self._hide(each) for key, each in value.items()}
        return list(map(self._hide, value)) if isinstance(value, list) else value

    def _alias(self, kind: str, token: int | str) -> str:
        return f"{kind}{self._secret}x{token}x"

    def _rename(self, text: str, kind: str) -> str:
        return self._special.sub(lambda match: self._alias(kind, self._special_ids[match[0]]), text)

    @functools.cached_property
    def _literal(self) -> tuple[Tokenizer, dict[int | None, int]]:
        literal = Tokenizer.from_str(self._backend.to_str())
        literal.encode_special_tokens = True
        aliases = {
            token: AddedToken(
                self._alias("real", token),
                lstrip=special.lstrip,
                rstrip=special.rstrip,
                normalized=special.normalized,
            )
            for token, special in self._specials.items()
        }
        literal.add_tokens(list(aliases.values()))
        return literal, {literal.token_to_id(a.content): token for token, a in aliases.items()}

    def _encode(self, tokenizer: Tokenizer, text: str, job: EncodeJob) -> list[int]:
        # Tokenising megabytes only to refuse them would take seconds and gigabytes.
        if job.answered and (least := len(text) // self._longest_token) >= self._context_length:
            raise self._too_long(f"at least {least}", field_of(job.prompt))
        if len(text) > _LONGEST_TEXT:
            field = field_of(job.prompt)
            raise RequestError(f"{field} has over {_LONGEST_TEXT:,} characters", field, status=413)
        # Only the batch form releases the GIL.
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=_adds(job))
        ids: list[int] = encoding.ids
        return ids

    def _too_long(self, count: str, field: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._context_length} tokens, but "
            f"{field} has {count} and the answer needs at least one more.",
            field,
            "context_length_exceeded",
        )


def _adds(job: EncodeJob) -> bool:
    """A template writes its own special tokens."""
    asked = job.add_special_tokens
    return isinstance(job.prompt, str) if asked is None else asked
