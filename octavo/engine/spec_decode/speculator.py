"""Adds guessed tokens to a step, where that is expected to give more tokens a second.

A guess is computed like a prompt's token, and the token after it is drawn as usual. It counts only
if the draw before it gave that very token, so no guess can change an answer.

Costs are in rows: a step costs as much as `free_rows` for reading the weights, and a row more
than one as its context grows. A guess pays if its chance over its cost beats the step's own ratio.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from octavo.engine.scheduler import Scheduler
from octavo.engine.sequence import DraftToken, Sequence
from octavo.engine.spec_decode.draft_model import DraftModel, Shadow
from octavo.engine.spec_decode.ngram_proposer import Lookup
from octavo.engine.step import Chunk

_LONGEST = 16  # draft
_MARGIN = 1.1
_FORCED_CHANCE = 0.99
# With overlap, a step that has drafts must wait for the one before it, and the host is on its path.
_WORTH_WAITING, _LOOK_EVERY = 1.25, 8


class _Guessers(NamedTuple):
    lookup: Lookup
    shadow: Shadow | None


class _Offer(NamedTuple):
    tokens: list[int]  # -1 where the draft model is yet to be asked
    gain: float
    cost: float


class Speculation:
    def __init__(
        self, scheduler: Scheduler, free_rows: float, vocabulary: int, model: DraftModel | None
    ) -> None:
        self._scheduler, self._free_rows, self._vocabulary = scheduler, free_rows, vocabulary
        self._model, self._looks = model, itertools.count()

    def is_worth_waiting(self) -> bool:
        """For the tokens of the step in flight. It goes by those before them."""
        if next(self._looks) % _LOOK_EVERY:
            return False
        streams = [s for s in self._scheduler.running if s.generated > 1 and s.tokens[-1] < 0]
        room = self._scheduler.limits.max_sequences - len(streams)
        return bool(self._plan(streams, room, _WORTH_WAITING))

    def extend(self, chunks: list[Chunk], overlap: bool) -> list[Chunk]:
        """Drafts get only the rows and the blocks that nothing else needs."""
        limits, streams = self._scheduler.limits, []
        tokens, rows = limits.max_tokens, limits.max_sequences
        for sequence, length, samples, scores, _ in chunks:
            tokens, rows = tokens - length, rows - samples - len(scores)
            if samples and length == 1 and sequence.generated:
                streams.append(sequence)
        drafts = self._plan(streams, min(tokens, rows), _WORTH_WAITING if overlap else 1)
        if not drafts:
            return chunks
        for sequence, draft in drafts.items():
            del draft[self._scheduler.stretch(sequence, len(draft)) :]
        asked = [(s, s.state.shadow, len(d)) for s, d in drafts.items() if d and d[0] < 0]
        if self._model and asked:
            drafts |= self._model.guess(asked)
        return [
            chunk._replace(draft=self._guesses(chunk.sequence, drafts[chunk.sequence]))
            if chunk.sequence in drafts
            else chunk
            for chunk in chunks
        ]

    def _plan(self, streams: list[Sequence], room: int, least: float) -> dict[Sequence, list[int]]:
        """Empty unless the step would give `least` times its tokens a second."""
        costly = self._scheduler.limits.costly_context
        weights = [1 + sequence.computed / costly for sequence in streams]
        tokens, cost = float(len(streams)), self._free_rows + sum(weights)
        plain, drafts = tokens / cost, {}
        for sequence, weight in zip(streams, weights, strict=True):
            most = min(room, _LONGEST, sequence.max_tokens - sequence.generated - 1)
            if most <= 0 or _MARGIN * least * weight * tokens >= cost:
                continue
            if sequence.state is None:
                sequence.state = _Guessers(Lookup(), Shadow(sequence) if self._model else None)
            offer = _take(self._cheap_guesses(sequence), most, weight, tokens, cost)
            if (model := self._model) and len(sequence.tokens) + most < model.context_length:
                own = weight + model.cost * (weight + self._free_rows / len(streams))
                guesses = itertools.repeat((-1, sequence.state.shadow.chance()))
                chat_models = offer, _take(guesses, most, own, tokens, cost)
                offer = max(chat_models, key=lambda it: (tokens + it.gain) / (cost + it.cost))
            if offer.tokens:
                drafts[sequence], room = offer.tokens, room - len(offer.tokens)
                tokens, cost = tokens + offer.gain, cost + offer.cost
        return drafts if tokens / cost >= least * plain else {}

    def _cheap_guesses(self, sequence: Sequence) -> Iterable[tuple[int, float]]:
        if sequence.matcher and (forced := sequence.matcher.forced()):
            return ((token, _FORCED_CHANCE) for token in forced)
        lookup: Lookup = sequence.state.lookup
        lookup.follow(sequence.tokens, len(sequence.tokens) - (sequence.tokens[-1] < 0))
        return lookup.guesses(sequence.tokens)

    def _guesses(self, sequence: Sequence, tokens: list[int]) -> tuple[DraftToken, ...]:
        guesses: list[DraftToken] = []
        for token in itertools.takewhile(self._vocabulary.__gt__, tokens):
            guess = DraftToken(guesses[-1] if guesses else sequence, token)
            if guess.matcher and guess.matcher.error:
                break
            guesses.append(guess)
        return tuple(guesses)


def _take(
    guesses: Iterable[tuple[int, float]], most: int, each: float, tokens: float, cost: float
) -> _Offer:
    """Those that pay, in a step that so far gives `tokens` for `cost`."""
    taken: list[int] = []
    gain, chance = 0.0, 1.0
    for token, own in itertools.islice(guesses, most):
        chance *= own
        if chance * (cost + each * len(taken)) <= _MARGIN * each * (tokens + gain):
            break
        taken.append(token)
        gain += chance
    return _Offer(taken, gain, each * len(taken))
