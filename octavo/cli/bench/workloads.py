"""Defines the benchmark workloads, and samples random requests from them."""

import itertools
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

TEMPERATURE, TOP_P = 0.7, 0.9
# So common that, after a space, each is one token in the usual tokenizers.
_COMMON = """the and for that with from this have will your about more when time they what
there which their other some into than then them only over also after first well year work
make like just know take people good look come think back even want give most find here thing
many long little world life hand part place case week point home water room money story fact
month right study book word side kind head house power hour game line city name team idea body
face level door health person history party result change morning reason girl moment teacher
force small large next early young public able light night paper music field table river road"""
WORDS = _COMMON.split()


@dataclass(frozen=True)
class Workload:
    """The shape of a load. Each stream sends its next request as soon as its last one ends."""

    streams: int  # the concurrency
    requests: int
    prompt: tuple[int, int]  # the minimum and maximum length, in tokens
    output: tuple[int, int]
    shared: int = 0  # the length of a prefix that all prompts have in common, on top of `prompt`


WORKLOADS = {
    "solo": Workload(streams=1, requests=3, prompt=(128, 128), output=(256, 256)),
    "chat": Workload(streams=16, requests=48, prompt=(32, 256), output=(32, 224)),
    "long": Workload(streams=2, requests=4, prompt=(2048, 2048), output=(16, 16)),
    "prefix": Workload(streams=16, requests=32, prompt=(32, 32), output=(64, 64), shared=1024),
}
WARM_UP = Workload(streams=16, requests=16, prompt=(16, 64), output=(8, 16))


@dataclass(frozen=True)
class BenchRequest:
    """One request to send."""

    text: str
    max_tokens: int
    ids: list[int] = field(default_factory=list)  # the text's token ids, for a bare engine
    due: float = 0.0  # seconds from the start, before which it is not sent


@dataclass(frozen=True)
class Load:
    """The requests of one run, and how many of them may be open at once."""

    streams: int
    requests: list[BenchRequest]


def random_text(count: int, rng: random.Random, words: Sequence[str] = WORDS) -> str:
    """Returns `count` random words, which is as many tokens."""
    return "".join(f" {word}" for word in rng.choices(words, k=count))


def sample_load(
    workload: Workload,
    rng: random.Random,
    words: Sequence[str] = WORDS,
    rate: float | None = None,
    lengths: random.Random | None = None,
) -> Load:
    """Samples a workload's requests. `rng` picks the words, and `lengths`, if given, the rest.

    With a `rate`, requests arrive as a Poisson process of so many a second, however slow the
    answers are.
    """
    shared, count = random_text(workload.shared, rng, words), workload.requests
    lengths = lengths or rng
    gaps = [lengths.expovariate(rate) if rate else 0.0 for _ in range(count - 1)]
    requests = []
    for due in itertools.accumulate(gaps, initial=0.0):
        text = shared + random_text(lengths.randint(*workload.prompt), rng, words)
        requests.append(BenchRequest(text, lengths.randint(*workload.output), due=due))
    return Load(count if rate else workload.streams, requests)
