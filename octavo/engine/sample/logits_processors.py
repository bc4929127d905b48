"""The registry of logits processors, which edit a step's logits in place before sampling.

To add a sampling field:

1. Declare it in `SamplingParams`.
2. Write a function like `apply_min_p` in min_p.py, in a new file of this folder.
3. Add it to `LOGITS_PROCESSORS`.

Temperature, top-k and top-p are not processors. The sampling kernel applies them afterwards.
"""

from collections.abc import Callable
from typing import NamedTuple

from octavo.engine.sample.min_p import apply_min_p
from octavo.engine.sample.penalties import apply_penalties
from octavo.engine.sample.token_masks import apply_token_masks
from octavo.engine.sequence import SampleRow, Sequence
from octavo_kernels.ops import Rows


class LogitsProcessor(NamedTuple):
    """One edit of the logits, and when the engine has to make it.

    `apply(logits, rows)` is called in every step, and row i of `logits.data[:, :logits.width]`
    belongs to `rows[i]`. It should return at once if no row asks for it, and must not wait for the
    device. Its edit of a row must depend on that row alone, and it must keep no state between
    steps. Then sampling is batch invariant, and survives speculation, preemption and failover.
    """

    apply: Callable[[Rows, list[SampleRow]], None]
    # Whether it reads the tokens that this sequence has generated. If so, the engine waits for the
    # last of them before sampling; otherwise `tokens[-1]` may be a placeholder.
    # It is called once for each sequence, when that is added.
    needs_last_token: Callable[[Sequence], bool] = lambda sequence: False
    # Whether it runs after the default logprobs are taken. Like top-p, it then leaves them alone.
    after_logprobs: bool = False


# They run in this order, except that those marked `after_logprobs` follow all the others.
LOGITS_PROCESSORS = [
    LogitsProcessor(apply_penalties, needs_last_token=lambda s: s.penalties is not None),
    LogitsProcessor(apply_token_masks, needs_last_token=lambda s: s.matcher is not None),
    LogitsProcessor(apply_min_p, after_logprobs=True),
]


def apply_logits_processors(logits: Rows, rows: list[SampleRow], after_logprobs: bool) -> None:
    """Runs the processors that come before logprobs are computed, or those that come after."""
    for processor in LOGITS_PROCESSORS:
        if processor.after_logprobs == after_logprobs:
            processor.apply(logits, rows)


def needs_last_token(sequence: Sequence) -> bool:
    """Whether any processor has to know a sequence's last token before the next is sampled."""
    return any(processor.needs_last_token(sequence) for processor in LOGITS_PROCESSORS)
