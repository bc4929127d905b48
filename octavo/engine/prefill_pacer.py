"""Sizes a step's prefill by measured time, so that prompts do not stall the streams beside them.

This bounds the inter-token latency (ITL). It costs little throughput, since a step reads the
weights for its decodes anyway. A prompt's TTFT grows by the time of the decodes that it waits for.
"""

from octavo.engine.step import Chunk, Limits

MIN_STEP_SECONDS = 0.15  # a pause that a reader does not notice
_DECODE_STEPS = 4  # a step may always take as long as so many steps without prefill
MIN_PREFILL_TOKENS = 64  # fewer rows make the GEMMs inefficient
_MIN_TIMED_TOKENS = 16  # a shorter prefill says little about the time of a token
_MEMORY = 0.5  # the weight of the earlier measurements, against the latest


class PrefillPacer:
    """Learns how long steps take, and gives the token budget of a step that has decodes."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._decode_seconds = 0.0  # of a step with no prefill
        self._token_seconds = 0.0  # of a step with prefill, for each of its tokens

    def budget(self, decodes: int) -> int:
        """Returns how many tokens a step with so many decodes may have, those included."""
        if not (decodes and self._token_seconds):
            return self._limits.max_tokens
        seconds = max(MIN_STEP_SECONDS, _DECODE_STEPS * self._decode_seconds)
        tokens = max(int(seconds / self._token_seconds), decodes + MIN_PREFILL_TOKENS)
        return min(tokens, self._limits.max_tokens)

    def prefill_seconds(self, tokens: int) -> float:
        """Estimates the time of so many prompt tokens. It is 0 where steps are not timed."""
        return tokens * self._token_seconds

    def record(self, chunks: list[Chunk], seconds: float) -> None:
        """Notes the time of a step that has just run."""
        prefills = [chunk for chunk in chunks if chunk.length > 1]
        if not prefills:
            self._decode_seconds = _blend(self._decode_seconds, seconds)
        elif sum(chunk.length for chunk in prefills) >= _MIN_TIMED_TOKENS:
            cost = self._limits.token_cost
            tokens = sum(each.length * cost(each.sequence.computed) for each in prefills)
            tokens += len(chunks) - len(prefills)
            self._token_seconds = _blend(self._token_seconds, seconds / tokens)


def _blend(earlier: float, latest: float) -> float:
    return _MEMORY * earlier + (1 - _MEMORY) * latest if earlier else latest
