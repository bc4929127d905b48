"""Measures each quantisation's memory, quality and throughput over HTTP.

python -m benchmarks.cpu.quantizations [--model MODEL]

The baseline for throughput is transformers' `generate`.
"""

import json
import random
import urllib.request
from dataclasses import replace

from tokenizers import Tokenizer

from benchmarks.common import libraries
from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, measure_url, post, serving
from benchmarks.common.workloads import Prompts
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS, Load
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource
from tests.support import quality
from tests.support.replica_process import replica_process

_QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def _serve(model: str, name: str, loads: list[Load]) -> tuple[str, list[float], list[float]]:
    """Returns the backend, the MiB of the weights and of the idle generator, and the speeds."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in quality.SETTINGS[name].items()]
    with serving([*OCTAVO, model, "--disable-speculation", *flags]) as (url, pid):
        resident = replica_process(pid, "Generator").memory_info().rss
        with urllib.request.urlopen(f"{url}/health") as response:
            runtime = json.load(response)["runtime"]
        body = {"messages": _QUESTION, "temperature": 0, "max_tokens": 24}
        answer = post(f"{url}/v1/chat/completions", body)["choices"][0]["message"]["content"]
        print(f"{name}: {answer!r}", flush=True)
        speeds = [result.tokens_per_second for result in measure_url(url, model, loads)[1:]]
    return runtime["backend"], [runtime["weight_bytes"] / 2**20, resident / 2**20], speeds


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    prompts = Prompts(Tokenizer.from_file(str(ModelSource(model).folder() / "tokenizer.json")))
    rng, solo = random.Random(0), replace(WORKLOADS["solo"], requests=1)
    chat = replace(WORKLOADS["chat"], requests=16)
    loads = [prompts.sample_load(workload, rng) for workload in (WARM_UP, solo, chat)]
    served = {name: _serve(model, name, loads) for name in quality.SETTINGS}
    runs = [
        libraries.isolated(libraries.measure_transformers, model, dtype, loads)[1:]
        for dtype in ("float32", "bfloat16")
    ]
    peer = [max(result.tokens_per_second for result in each) for each in zip(*runs, strict=True)]
    qualities = quality.measure(model, quality.python_manual())
    print(f"\ntransformers: {peer[0]:.3g} tokens/s on solo and {peer[1]:.3g} on chat\n")
    print(
        "| quantization | backend | weights, MiB | generator, MiB | perplexity | mean KL |", end=""
    )
    print(" same top token | solo | chat |\n|---|---|" + "--:|" * 7)
    for name, (backend, memory, speeds) in served.items():
        found = qualities[name]
        cells = [name, backend, *(f"{size:.0f}" for size in memory)]
        cells += [f"{found.perplexity:.2f} ({found.perplexity_change:+.1%})"]
        cells += [f"{found.mean_kl:.2g}", f"{found.same_top_token:.1%}"]
        cells += [f"{own:.0f} ({own / its:.1f}x)" for own, its in zip(speeds, peer, strict=True)]
        print("|", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
