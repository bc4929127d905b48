"""Closes a model's thought when its budget of tokens is spent."""

import codecs
from typing import NamedTuple

from octavo.engine.sampling_params import ThinkingBudget

_GRACE_TOKENS = 3  # that may finish a character


class Thought(NamedTuple):
    """How far an answer has got with its thought.

    It follows the text, as the parser does, since a model can spell a tag with other tokens.
    """

    budget: ThinkingBudget
    closing: tuple[int, ...]  # the tokens of the end tag
    is_open: bool
    spent: int = 0
    text: bytes = b""  # as much of its end as could begin a tag
    closed: int = 0  # how many of the closing tokens it ends with

    def after(self, token: int, spelling: bytes) -> "Thought | None":
        """None once the thought has ended, or the answer has begun without one."""
        start, end, text = self.budget.start, self.budget.end, self.text + spelling
        if not self.is_open:
            text = text.lstrip()
            if not text.startswith(start):
                return self._replace(text=text) if start.startswith(text) else None
        if end in text:
            return None
        goes_on = self.closing[self.closed : self.closed + 1] == (token,)
        return self._replace(
            is_open=True,
            spent=self.spent + 1 if self.is_open else 0,
            text=text[-len(end) :],
            closed=self.closed + 1 if goes_on else int(self.closing[:1] == (token,)),
        )

    def forced(self) -> tuple[int, ...]:
        """The tokens that must come next: none while the budget lasts."""
        over = self.spent - self.budget.tokens
        if not self.is_open or over < 0:
            return ()
        _, whole = codecs.utf_8_decode(self.text, "replace", False)
        in_character = whole < len(self.text)
        return () if in_character and over < _GRACE_TOKENS else self.closing[self.closed :]
