"""Samples prompts whose token ids are known, and summarises a run for comparison."""

import itertools
import random
import re
import statistics
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from octavo.cli.bench.driver import Trace
from octavo.cli.bench.workloads import BenchRequest, Load, Workload, random_text, sample_load


class Prompts:
    """Makes prompts of random words of one token each, so that their lengths are known."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        pieces = tokenizer.get_vocab()
        self._words = sorted(p[1:] for p in pieces if re.fullmatch("[Ġ▁][a-z]{3,}", p))

    def sample_load(self, workload: Workload, rng: random.Random) -> Load:
        load = sample_load(workload, rng, self._words)
        return Load(load.streams, [self._with(request, request.text) for request in load.requests])

    def with_new_words(self, load: Load, rng: random.Random) -> Load:
        """Returns a load of the same lengths with new words, which no prefix cache holds."""
        requests = [
            self._with(request, random_text(len(request.ids), rng, self._words))
            for request in load.requests
        ]
        return Load(load.streams, requests)

    def _with(self, request: BenchRequest, text: str) -> BenchRequest:
        return replace(request, text=text, ids=self._tokenizer.encode(text).ids)


@dataclass(frozen=True)
class Result:
    """The figures by which servers and engines are compared on one load."""

    tokens_per_second: float
    first_token_ms: float  # the median TTFT
    longest_gap_ms: float


def summarise(traces: list[Trace]) -> Result:
    """Computes the result. Raises if any request failed or has the wrong number of tokens."""
    for trace in traces:
        if trace.error:
            raise RuntimeError(f"a request failed: {trace.error}")
        if trace.tokens != trace.request.max_tokens:
            raise RuntimeError(
                f"asked for {trace.request.max_tokens} tokens and got {trace.tokens}"
            )
    seconds = max(t.ended or t.arrivals[-1] for t in traces) - min(t.sent for t in traces)
    gaps = (later - earlier for t in traces for earlier, later in itertools.pairwise(t.arrivals))
    return Result(
        tokens_per_second=sum(t.tokens for t in traces) / seconds,
        first_token_ms=1e3 * statistics.median(t.arrivals[0] - t.sent for t in traces),
        longest_gap_ms=1e3 * max(gaps, default=0),
    )
