"""When a request that lost its replica is tried again, and how a poison request is isolated.

A poison request kills whichever replica runs it. At first it looks just like the others in its
batch, so those that keep losing replicas are retried one at a time, and only it goes on failing.
"""

import asyncio
import contextlib
from dataclasses import dataclass

MAX_LOSSES_IN_A_ROW = 4  # with no new token between them
MAX_LOSSES = 32
RETRY_SECONDS = 0.5


@dataclass
class Retries:
    """Counts the replicas that one request has lost."""

    losses: int = 0
    losses_in_a_row: int = 0

    @property
    def may_be_poison(self) -> bool:
        return self.losses_in_a_row > 1

    def note_loss(self) -> bool:
        """Counts a lost replica, and returns whether the request may be tried again."""
        self.losses += 1
        self.losses_in_a_row += 1
        return self.losses_in_a_row < MAX_LOSSES_IN_A_ROW and self.losses < MAX_LOSSES

    def note_progress(self) -> None:
        self.losses_in_a_row = 0

    def attempt(self, quarantine: asyncio.Lock) -> contextlib.AbstractAsyncContextManager[None]:
        """The context to hold until an attempt shows progress or is lost.

        `quarantine` is one lock that all of the caller's requests share.
        """
        return quarantine if self.may_be_poison else contextlib.nullcontext()
