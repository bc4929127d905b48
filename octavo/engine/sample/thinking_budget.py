"""Thinking budgets: ends a model's reasoning by force once it has used its budget of tokens."""

import codecs
from typing import NamedTuple

from octavo.engine.sampling_params import ThinkingBudget

_GRACE_TOKENS = 3  # allowed beyond the budget, to finish a UTF-8 character


class ThinkingState(NamedTuple):
    """How far an output has got with its reasoning.

    It follows the text, as the parser does, since a model can spell a tag with other tokens.
    """

    budget: ThinkingBudget
    end_tag: tuple[int, ...]  # as tokens
    is_open: bool  # whether the start tag has come
    spent: int = 0  # tokens since the start tag
    text: bytes = b""  # as much of the output's end as could begin a tag
    end_matched: int = 0  # how many of the end tag's tokens the output ends with

    def after(self, token: int, token_text: bytes) -> "ThinkingState | None":
        """Returns the state after one more token, or None once there is no reasoning to limit.

        That is when the reasoning has ended, or the output has begun without any.
        """
        start, end, text = self.budget.start, self.budget.end, self.text + token_text
        if not self.is_open:
            text = text.lstrip()
            if not text.startswith(start):
                return self._replace(text=text) if start.startswith(text) else None
        if end in text:
            return None
        if self.end_tag[self.end_matched : self.end_matched + 1] == (token,):
            matched = self.end_matched + 1
        else:
            matched = 1 if self.end_tag[:1] == (token,) else 0
        spent = self.spent + 1 if self.is_open else 0
        return self._replace(is_open=True, spent=spent, text=text[-len(end) :], end_matched=matched)

    def forced(self) -> tuple[int, ...]:
        """Returns the rest of the end tag if the budget is spent, and otherwise nothing."""
        excess = self.spent - self.budget.tokens
        if not self.is_open or excess < 0:
            return ()
        _, decoded_bytes = codecs.utf_8_decode(self.text, "replace", False)
        in_character = decoded_bytes < len(self.text)
        return () if in_character and excess < _GRACE_TOKENS else self.end_tag[self.end_matched :]
