"""Prompts whose ids are known, and the figures that contestants are compared by."""

import itertools
import random
import re
import statistics
from dataclasses import dataclass, replace

from tokenizers import Tokenizer

from octavo.cli.bench.driver import Trace
from octavo.cli.bench.workloads import Job, Load, Workload, draw, text_of


class Prompts:
    """Random words of one token each, so that a text's length in tokens is known."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        pieces = tokenizer.get_vocab()
        self._words = sorted(p[1:] for p in pieces if re.fullmatch("[Ġ▁][a-z]{3,}", p))

    def draw(self, workload: Workload, rng: random.Random) -> Load:
        load = draw(workload, rng, self._words)
        return Load(load.streams, [self._with(job, job.text) for job in load.jobs])

    def redraw(self, load: Load, rng: random.Random) -> Load:
        """The same lengths, in other words."""
        jobs = [self._with(job, text_of(len(job.ids), rng, self._words)) for job in load.jobs]
        return Load(load.streams, jobs)

    def _with(self, job: Job, text: str) -> Job:
        return replace(job, text=text, ids=self._tokenizer.encode(text).ids)


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    first_token_ms: float  # the median
    longest_gap_ms: float


def summarise(traces: list[Trace]) -> Result:
    for trace in traces:
        if trace.error:
            raise RuntimeError(f"a request failed: {trace.error}")
        if trace.tokens != trace.job.max_tokens:
            raise RuntimeError(f"asked for {trace.job.max_tokens} tokens and got {trace.tokens}")
    seconds = max(t.ended or t.arrivals[-1] for t in traces) - min(t.sent for t in traces)
    gaps = (later - earlier for t in traces for earlier, later in itertools.pairwise(t.arrivals))
    return Result(
        tokens_per_second=sum(t.tokens for t in traces) / seconds,
        first_token_ms=1e3 * statistics.median(t.arrivals[0] - t.sent for t in traces),
        longest_gap_ms=1e3 * max(gaps, default=0),
    )
