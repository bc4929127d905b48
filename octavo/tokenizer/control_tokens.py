"""Keeps what a client types from becoming the tokens that give a prompt its structure.

Typed control tokens hide behind secret names while the template runs. The template's own then get
other secret names, and the typed ones return for a tokeniser that knows only those names.
"""

import functools
import json
import re
import secrets
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from tokenizers import AddedToken, Tokenizer

from octavo.tokenizer.chat_formats import END_THINK, THINK
from octavo.tokenizer.types import Conversation, Json

# The model writes these into its own text, which a client sends back as it got it.
_ASSISTANTS_OWN = THINK, END_THINK, "<tool_call>", "</tool_call>"
_MARK = re.compile(r"[^\w\s].*\w|\w.*[^\w\s]")  # unlike added words and runs of white space


class ControlTokens:
    """The special tokens, and the other added tokens that occur in the template's `structure`."""

    def __init__(self, tokenizer: Tokenizer, structure: str) -> None:
        self._tokenizer, self._secret = tokenizer, secrets.token_hex(12)
        self._tokens = {
            index: token
            for index, token in tokenizer.get_added_tokens_decoder().items()
            if token.special
            or token.content in _ASSISTANTS_OWN
            or (token.content in structure and _MARK.search(token.content))
        }
        self.ids = {token.content: index for index, token in self._tokens.items()}
        names = sorted(self.ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")

    def hide(self, conversation: Conversation) -> Conversation:
        tools = conversation.tools
        return replace(
            conversation,
            messages=list(map(self._hide_message, conversation.messages)),
            tools=tools and replace(tools, specs=self._hide(tools.specs)),
            variables=self._hide(conversation.variables),
        )

    def encode(self, rendered: str, encode: Callable[[Tokenizer, str], list[int]]) -> list[int]:
        """The ids of what the template made of a hidden conversation."""
        text = re.sub(
            self._alias("typed", r"(\d+)"),
            lambda match: self._tokens[int(match[1])].content,
            self._rename(rendered, "real"),
        )
        literal, real_ids = self._literal
        return [real_ids.get(token, token) for token in encode(literal, text)]

    def _hide_message(self, message: Json) -> Json:
        hidden: Json = self._hide(message)
        if message["role"] == "assistant":
            hidden["content"] = self._rename(message["content"], "typed", but=_ASSISTANTS_OWN)
        return hidden

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._rename(value, "typed")
        if isinstance(value, dict):
            return {self._hide(key): self._hide(each) for key, each in value.items()}
        return list(map(self._hide, value)) if isinstance(value, list) else value

    def _alias(self, kind: str, token: int | str) -> str:
        return f"{kind}{self._secret}x{token}x"

    def _rename(self, text: str, kind: str, but: Collection[str] = ()) -> str:
        return self._pattern.sub(
            lambda match: match[0] if match[0] in but else self._alias(kind, self.ids[match[0]]),
            text,
        )

    @functools.cached_property
    def _literal(self) -> tuple[Tokenizer, dict[int | None, int]]:
        """A tokeniser that reads control tokens as text, and the real id of each secret name."""
        described = json.loads(self._tokenizer.to_str())
        for entry in described["added_tokens"]:
            entry["special"] = entry["id"] in self._tokens
        literal = Tokenizer.from_str(json.dumps(described))
        literal.encode_special_tokens = True
        aliases = {
            index: AddedToken(
                self._alias("real", index),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for index, token in self._tokens.items()
        }
        literal.add_tokens(list(aliases.values()))
        return literal, {literal.token_to_id(a.content): index for index, a in aliases.items()}
