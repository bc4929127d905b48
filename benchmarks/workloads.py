"""The workloads, and what is measured on them."""

import itertools
import random
import re
import statistics
from dataclasses import dataclass, field

from tokenizers import Tokenizer

TEMPERATURE, TOP_P = 0.7, 0.9


@dataclass(frozen=True)
class Workload:
    """Each stream sends its next request as soon as its last one ends."""

    streams: int
    requests: int
    prompt: tuple[int, int]  # tokens, least and most
    output: tuple[int, int]
    shared: int = 0  # tokens before each prompt that all have in common


WORKLOADS = {
    "solo": Workload(streams=1, requests=3, prompt=(128, 128), output=(256, 256)),
    "chat": Workload(streams=16, requests=48, prompt=(32, 256), output=(32, 224)),
    "long": Workload(streams=2, requests=4, prompt=(2048, 2048), output=(16, 16)),
    "prefix": Workload(streams=16, requests=32, prompt=(32, 32), output=(64, 64), shared=1024),
}
WARM_UP = Workload(streams=16, requests=16, prompt=(16, 64), output=(8, 16))


@dataclass(frozen=True)
class Job:
    text: str
    ids: list[int]
    max_tokens: int


@dataclass(frozen=True)
class Load:
    streams: int
    jobs: list[Job]


class Prompts:
    """Random words of one token each, so that a text's length in tokens is known."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        pieces = tokenizer.get_vocab()
        self._words = sorted(p[1:] for p in pieces if re.fullmatch("[Ġ▁][a-z]{3,}", p))

    def draw(self, workload: Workload, rng: random.Random) -> Load:
        shared = self._text(workload.shared, rng)
        lengths = [rng.randint(*workload.prompt) for _ in range(workload.requests)]
        texts = [shared + self._text(length, rng) for length in lengths]
        return Load(workload.streams, [self._job(t, rng.randint(*workload.output)) for t in texts])

    def redraw(self, load: Load, rng: random.Random) -> Load:
        """The same lengths, in other words."""
        jobs = [self._job(self._text(len(job.ids), rng), job.max_tokens) for job in load.jobs]
        return Load(load.streams, jobs)

    def _text(self, count: int, rng: random.Random) -> str:
        return "".join(f" {word}" for word in rng.choices(self._words, k=count))

    def _job(self, text: str, max_tokens: int) -> Job:
        return Job(text, self._tokenizer.encode(text).ids, max_tokens)


@dataclass
class Trace:
    """One request: when it was sent, and when each piece of its answer came."""

    job: Job
    sent: float
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    first_token_ms: float  # the median
    longest_gap_ms: float


def summarise(traces: list[Trace]) -> Result:
    for trace in traces:
        if trace.tokens != trace.job.max_tokens:
            raise RuntimeError(f"asked for {trace.job.max_tokens} tokens and got {trace.tokens}")
    seconds = max(t.arrivals[-1] for t in traces) - min(t.sent for t in traces)
    gaps = (later - earlier for t in traces for earlier, later in itertools.pairwise(t.arrivals))
    return Result(
        tokens_per_second=sum(t.tokens for t in traces) / seconds,
        first_token_ms=1e3 * statistics.median(t.arrivals[0] - t.sent for t in traces),
        longest_gap_ms=1e3 * max(gaps, default=0),
    )
