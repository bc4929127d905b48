"""Measures throughput with and without speculative decoding, over HTTP.

python -m benchmarks.cpu.spec_decode [--rounds N] [--workloads NAME...] [-- FLAG...]

Two servers take turns. Flags after `--` are passed to the one that speculates.
"""

import collections
import inspect
import random
import statistics
import time

from tokenizers import Tokenizer

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, measure_url, post, serving
from benchmarks.common.workloads import Prompts
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource
from tests.support.quality import python_manual

_TEXTS = "rewrite text", "rewrite code", "rewrite code alone", "story"
_BEGUN = {"role": "assistant", "content": "```python\ndef compute"}
_TOPICS = "a lighthouse keeper", "a lost dog", "a night train", "a baker", "a storm at sea"


def prompt_of(kind: str, turn: int) -> str:
    """Returns a prompt that differs in each turn, so that none is in the prefix cache.

    Rewriting repeats the prompt, which suits the n-gram proposer. A story does not.
    """
    if kind == "story":
        return f"Write a long story about {_TOPICS[turn % len(_TOPICS)]}."
    if kind == "rewrite text":
        paragraphs = [p for p in python_manual().split("\n\n") if 900 < len(p) < 1600]
        task = "Fix any spelling mistakes in this text, and write it out again in full."
        return f"{task}\n\n{paragraphs[turn % len(paragraphs)]}"
    functions = statistics.median_grouped, statistics.quantiles, statistics.harmonic_mean
    source = inspect.getsource((*functions, random.Random.choices, random.Random.sample)[turn % 5])
    head, _, body = source.split('"""', 2)
    code = inspect.cleandoc(f"\n{head.rstrip()}{body}")
    # The two kinds differ from the start, or the second would find its prompt cached.
    verb = "Rewrite" if kind == "rewrite code" else "Repeat"
    task = f"{verb} this function with the new name `compute`, and change nothing else."
    return f"{task}\n\n```python\n{code}\n```"


def request_of(kind: str, turn: int) -> dict[str, object]:
    """Returns the request's body.

    "rewrite code alone" asks as an editor does: it prefills the answer, and stops at the fence.
    """
    messages = [{"role": "user", "content": prompt_of(kind, turn)}]
    body = {"messages": messages, "max_tokens": 400, "seed": 0}
    if kind == "rewrite code alone":
        body |= {"messages": [*messages, _BEGUN], "continue_final_message": True, "stop": "```"}
    return body | {"temperature": 0.7 if kind == "story" else 0.0}


def ask(url: str, body: dict[str, object]) -> tuple[float, str]:
    """Returns the tokens per second, with prefill counted in the time, and the answer."""
    start = time.perf_counter()
    answer = post(f"{url}/v1/chat/completions", body)
    speed = answer["usage"]["completion_tokens"] / (time.perf_counter() - start)
    return speed, answer["choices"][0]["message"]["content"]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", default=[*_TEXTS, *WORKLOADS])
    parser.add_argument("flags", nargs="*", help="for the server that speculates")
    arguments = parser.parse_args()
    folder, rng = ModelSource(DEFAULT_MODEL).folder(), random.Random(0)
    prompts = Prompts(Tokenizer.from_file(str(folder / "tokenizer.json")))
    speeds: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    with (
        serving([*OCTAVO, *arguments.flags]) as (on, _),
        serving([*OCTAVO, "--disable-speculation"]) as (off, _),
    ):
        for url in on, off:
            measure_url(url, DEFAULT_MODEL, [prompts.sample_load(WARM_UP, rng)])
        time.sleep(3)  # for what the warm-up started to settle
        for turn in range(arguments.rounds):
            for name in arguments.workloads:
                texts, load = set(), name in WORKLOADS and prompts.sample_load(WORKLOADS[name], rng)
                for url in (on, off)[:: -1 if turn % 2 else 1]:
                    if load:
                        (result,) = measure_url(url, DEFAULT_MODEL, [load], seed=turn)
                        speed = result.tokens_per_second
                    else:
                        speed, text = ask(url, request_of(name, turn))
                        texts.add(text)
                    speeds[name, url].append(speed)
                if len(texts) > 1:
                    raise SystemExit(f"speculation changed an answer: {texts}")
                print(
                    f"{name}: {speeds[name, on][-1]:.1f} and {speeds[name, off][-1]:.1f}",
                    flush=True,
                )
    print("\n| | with | without | ratio | each round's |\n|---|--:|--:|--:|---|")
    for name in arguments.workloads:
        ratios = [a / b for a, b in zip(speeds[name, on], speeds[name, off], strict=True)]
        cells = [f"{statistics.median(speeds[name, url]):.3g}" for url in (on, off)]
        cells += [f"{statistics.median(ratios):.2f}", ", ".join(f"{r:.2f}" for r in ratios)]
        print("|", " | ".join([name, *cells]), "|")


if __name__ == "__main__":
    main()
