"""Times reranking 200 passages through Cohere's client, against sentence-transformers.

python -m benchmarks.cpu.rerank
"""

import random
import statistics
import time
from pathlib import Path

import cohere
from sentence_transformers import CrossEncoder

from benchmarks.common import servers
from benchmarks.common.arguments import make_parser
from tests.support.real_models import MS_MARCO

QUERY = "How does a stream continue when its replica dies?"
_PASSAGES, _BATCH_SIZES = 200, (8, 32)  # the library's default is 32


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=MS_MARCO)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, rng = parser.parse_args(), random.Random(0)
    words = (Path(__file__).parents[2] / "docs/guides/scaling.md").read_text().split()
    library, seconds = CrossEncoder(arguments.model, device="cpu"), dict[str, list[float]]()
    error = 0.0
    with servers.serving([*servers.OCTAVO, arguments.model]) as (url, _):
        client = cohere.ClientV2("unused", base_url=url)
        for _ in range(1 + arguments.rounds):  # the first warms up
            starts = (rng.randrange(len(words) - 100) for _ in range(_PASSAGES))
            passages = [" ".join(words[at : at + rng.randint(20, 100)]) for at in starts]
            start = time.perf_counter()
            results = client.rerank(model=arguments.model, query=QUERY, documents=passages).results
            seconds.setdefault("octavo", []).append(time.perf_counter() - start)
            for size in _BATCH_SIZES:
                start = time.perf_counter()
                expected = library.predict([(QUERY, each) for each in passages], batch_size=size)
                name = f"CrossEncoder.predict, batches of {size}"
                seconds.setdefault(name, []).append(time.perf_counter() - start)
            error = max(error, *(abs(r.relevance_score - expected[r.index]) for r in results))
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.2f} s")
    ours, *peers = medians.values()
    print(f"octavo takes {ours / min(peers):.2f}x the library's time; scores differ by {error:.1e}")


if __name__ == "__main__":
    main()
