"""Prompts and conversations to token ids."""

import contextlib
import functools
import re
import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Tokenizer

from octavo.errors import RequestError, one_line
from octavo.text.template import CHATML, CHATML_END

if TYPE_CHECKING:
    from transformers import TokenizersBackend


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]


Prompt = str | list[int] | Conversation


@dataclass(frozen=True)
class Encoded:
    ids: list[int]
    eos_token_ids: frozenset[int]
    stops: tuple[str, ...] = ()


def field_of(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"


class Encoder:
    def __init__(
        self, tokenizer: "TokenizersBackend", context_length: int, chat_template: str | None = None
    ) -> None:
        self._tokenizer, self._context_length = tokenizer, context_length
        self._template = chat_template
        self._backend: Tokenizer = tokenizer.backend_tokenizer
        self._longest_token = max(map(len, self._backend.get_vocab()))
        added = self._backend.get_added_tokens_decoder()
        self._specials = {token: added[token] for token in added if added[token].special}
        self._special_ids = {special.content: token for token, special in self._specials.items()}
        names = sorted(self._special_ids, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._secret = secrets.token_hex(12)

    def __call__(self, prompt: Prompt) -> Encoded:
        if isinstance(prompt, Conversation):
            ids = self._encode_conversation(prompt.messages)
        elif isinstance(prompt, str):
            ids = self._encode(self._backend, prompt, "prompt", add_special_tokens=True)
        else:
            ids = prompt
        if not ids:
            raise RequestError(f"{field_of(prompt)} yields no token", field_of(prompt))
        if len(ids) >= self._context_length:
            raise self._too_long(str(len(ids)), field_of(prompt))
        # A model that was not trained on ChatML has no end-of-text token for its turns.
        chatml = self._template == CHATML and isinstance(prompt, Conversation)
        ends = self._tokenizer.eos_token_id, self._special_ids.get(CHATML_END) if chatml else None
        stops = (CHATML_END,) if chatml and CHATML_END not in self._special_ids else ()
        return Encoded(ids, frozenset(token for token in ends if token is not None), stops)

    def warm_up(self) -> None:
        """Compiles the chat template, if there is one."""
        with contextlib.suppress(RequestError):
            self(Conversation([{"role": "user", "content": "Hello"}]))

    def _encode_conversation(self, messages: list[dict[str, str]]) -> list[int]:
        """Only the template writes special tokens. Typed into a message, they are ordinary text.

        Typed ones hide behind a secret while the template runs. The template's own then get
        secret names, and the typed ones return for a tokeniser that knows only the secret names.
        """
        hidden = [{key: self._rename(text, "typed") for key, text in m.items()} for m in messages]
        text = self._render(hidden)
        if hidden == messages:
            return self._encode(self._backend, text, "messages")
        text = re.sub(
            self._alias("typed", r"(\d+)"),
            lambda match: self._specials[int(match[1])].content,
            self._rename(text, "real"),
        )
        literal, real_ids = self._literal
        return [real_ids.get(token, token) for token in self._encode(literal, text, "messages")]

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

    def _render(self, messages: list[dict[str, str]]) -> str:
        if not (self._template or self._tokenizer.chat_template):
            raise RequestError(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            )
        try:
            text = self._tokenizer.apply_chat_template(
                messages, chat_template=self._template, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise RequestError(
                f"the chat template refused these messages: {one_line(error)}", "messages"
            ) from error
        return str(text)

    def _encode(
        self, tokenizer: Tokenizer, text: str, field: str, add_special_tokens: bool = False
    ) -> list[int]:
        # Tokenising megabytes only to refuse them would take seconds and gigabytes.
        if (least := len(text) // self._longest_token) >= self._context_length:
            raise self._too_long(f"at least {least}", field)
        # Only the batch form releases the GIL.
        ids: list[int] = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[
            0
        ].ids
        return ids

    def _too_long(self, count: str, field: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._context_length} tokens, but "
            f"{field} has {count} and the answer needs at least one more.",
            field,
            "context_length_exceeded",
        )
