"""The work of one step, and the limits that it has to keep. Chunked prefill is sized here."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

from octavo.engine.sampling_params import SamplingParams
from octavo.engine.sequence import DraftToken, Sequence
from octavo.engine.types import Request


class Chunk(NamedTuple):
    """One sequence's part of a step: its next `length` tokens. A decode is a chunk of one."""

    sequence: Sequence
    length: int
    samples: bool  # whether it reaches the sequence's end, and so samples the next token
    logprobs_at: range = range(0)  # the positions whose logits are needed for prompt logprobs
    draft: tuple[DraftToken, ...] = ()  # these follow its last token, and each samples too


def unscheduled_chunk(ids: list[int], start: int, blocks: range, sampling: SamplingParams) -> Chunk:
    """Returns a chunk of `ids[start:]` in these blocks, for start-up steps with no scheduler."""
    sequence = Sequence(Request("startup", ids, sampling))
    sequence.blocks.extend(blocks)
    sequence.computed = start
    return Chunk(sequence, len(ids) - start, True)


@dataclass(frozen=True)
class Limits:
    """The sizes that the scheduler keeps to, and that the runner's buffers are made for."""

    block_size: int
    max_sequences: int  # vLLM's max_num_seqs, and also the number of rows of logits
    max_tokens: int  # the token budget of a step: vLLM's max_num_batched_tokens
    # The context length at which a token's attention costs as much as the rest of its forward
    # pass. Prefill chunks shrink beyond it, so that a long prompt does not stall the decodes.
    costly_context: int
    context_length: int  # the most tokens of one sequence: vLLM's max_model_len
    prefix_caching: bool = True
    # A hybrid model has a second pool: of blocks for the layers with this sliding window, or of
    # slots for recurrent states.
    window: int = 0
    window_blocks: int = 0
    state_slots: int = 0
    # The longest embedding span whose tokens see one another. A chunk never ends inside such a
    # span, so a step may pass its budget by one.
    max_bidirectional: int = 0

    @property
    def buffer_tokens(self) -> int:
        """The most tokens that a step can have."""
        return self.max_tokens + self.max_bidirectional

    @property
    def max_window_blocks(self) -> int:
        """The most blocks of the second pool that one sequence holds: a window and a chunk."""
        return math.ceil((self.window + self.buffer_tokens) / self.block_size) + 2

    def token_cost(self, context: int) -> float:
        """Returns how much of the token budget one token takes, after `context` earlier ones."""
        return max(1.0, context / self.costly_context)


class Step:
    """Collects one step's chunks, and counts what is left of its tokens and its rows of logits."""

    def __init__(self, limits: Limits, decodes: list[Sequence]) -> None:
        self._limits = limits
        self._decodes = {sequence: Chunk(sequence, 1, True) for sequence in decodes}
        self._paused: dict[Sequence, Chunk] = {}
        self.prefills: dict[Sequence, Chunk] = {}
        self.tokens_left = limits.max_tokens - len(decodes)
        self.rows_left = limits.max_sequences - len(decodes)
        self.pending_hashes: set[bytes] = set()  # of the blocks that are being computed
        self.blocked: set[Sequence] = set()  # waiting sequences that cannot start in this step

    @property
    def has_room(self) -> bool:
        return self.tokens_left > 0 and self.rows_left > 0

    def take(self, tokens: int, rows: int) -> None:
        self.tokens_left -= tokens
        self.rows_left -= rows

    def give_back(self, tokens: int, rows: int) -> None:
        self.take(-tokens, -rows)

    def add_prefill(self, sequence: Sequence) -> Chunk:
        """Adds as much of a prompt as there is room for. This is chunked prefill."""
        cost = self._limits.token_cost(sequence.computed)
        left = len(sequence.tokens) - sequence.computed
        count = min(left, max(1, int(self.tokens_left / cost)))
        if self._limits.max_bidirectional:
            end = sequence.computed + count
            count += sum(span.end - end for span in sequence.spans if span.start < end < span.end)
        positions = range(0)
        if sequence.needs_prompt_logprobs:  # each of those positions takes a row of logits
            count = min(count, sequence.logprob_position - sequence.computed + self.rows_left)
            end = min(sequence.computed + count, sequence.prompt_length - 1)
            positions = range(sequence.logprob_position, end)
        self.prefills[sequence] = chunk = Chunk(sequence, count, count == left, positions)
        self.take(round(count * cost), len(positions) + (1 if chunk.samples else 0))
        return chunk

    def pause(self, sequence: Sequence) -> None:
        """Sets a decode aside to free its budget. `chunks` puts it back if there is still room."""
        if chunk := self._decodes.pop(sequence, None):
            self._paused[sequence] = chunk
            self.give_back(tokens=1, rows=1)

    def drop(self, sequence: Sequence) -> None:
        """Leaves out the decode of a sequence that has been preempted."""
        self.pause(sequence)
        del self._paused[sequence]

    def chunks(self) -> list[Chunk]:
        """Returns the decodes, the paused ones for which there is still room, and the prefills."""
        room = max(0, min(self.tokens_left, self.rows_left))
        resumed = itertools.islice(self._paused.values(), room)
        return [*self._decodes.values(), *resumed, *self.prefills.values()]
