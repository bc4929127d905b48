"""Measures structured output: how many answers validate, and what a grammar costs in speed.

python -m benchmarks.cpu.structured_output [--model MODEL]
"""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema
from tokenizers import Tokenizer

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, measure_url, post, serving, stream_beside
from benchmarks.common.workloads import Prompts
from octavo.cli.bench.workloads import TEMPERATURE, TOP_P, WARM_UP, WORKLOADS
from octavo.config.settings import Settings
from octavo.models.loader.source import ModelSource
from tests.support.schemas import SCHEMAS

_SEEDS = 8
# Too long to end within the workload's answers, so that both sides make as many tokens.
_ENDLESS = {"type": "array", "minItems": 100, "items": SCHEMAS["a city"]}


def report_pauses(url: str) -> None:
    """Reports how long compiling a grammar stalls another stream."""
    wide = {f"field_{i}": {"type": "string", "pattern": f"^[a-z]+{i}$"} for i in range(3000)}
    with stream_beside(url) as longest_gap:
        print(f"a stream's longest gap, alone: {longest_gap():.0f} ms")
        for name, schema in [
            ("the server's first grammar", SCHEMAS["a person"]),
            ("a new small schema", SCHEMAS["a meeting"]),
            ("a schema of 3,000 patterns", {"properties": wide, "required": list(wide)}),
        ]:
            start = time.perf_counter()
            post(f"{url}/v1/completions", {"prompt": "a", "max_tokens": 1, "guided_json": schema})
            took = 1e3 * (time.perf_counter() - start)
            print(f"beside {name} (answered in {took:.0f} ms): {longest_gap():.0f} ms")


def report_validity(url: str) -> None:
    """Reports how many constrained answers finish, and how many of those fit their schema."""

    def ask(name: str, seed: int) -> Any:
        question = f"Give {name} as JSON that fits this schema: {json.dumps(SCHEMAS[name])}"
        form = {"type": "json_schema", "json_schema": {"name": "it", "schema": SCHEMAS[name]}}
        body: dict[str, Any] = {"messages": [{"role": "user", "content": question}]}
        body["response_format"] = form
        body |= {"seed": seed, "temperature": TEMPERATURE, "top_p": TOP_P, "max_tokens": 512}
        return post(f"{url}/v1/chat/completions", body)["choices"][0]

    names = [name for name in SCHEMAS for _ in range(_SEEDS)]
    with ThreadPoolExecutor(16) as pool:
        choices = list(pool.map(ask, names, range(len(names))))
    ended, valid, cut = 0, 0, []
    for name, choice in zip(names, choices, strict=True):
        if choice["finish_reason"] != "stop":
            cut.append(name)
            continue
        kind = jsonschema.Draft202012Validator
        validator = kind(SCHEMAS[name], format_checker=kind.FORMAT_CHECKER)
        ended += 1
        if validator.is_valid(json.loads(choice["message"]["content"])):
            valid += 1
    print(
        f"{len(names)} answers to {len(SCHEMAS)} schemas: {ended} end with stop, {valid} validate"
    )
    print(f"cut off: {cut}")


def report_speed(url: str, model: str, rounds: int) -> None:
    """Reports throughput on the chat workload with and without a grammar."""
    prompts = Prompts(Tokenizer.from_file(str(ModelSource(model).folder() / "tokenizer.json")))
    measure_url(url, model, [prompts.sample_load(WARM_UP, random.Random())])
    sides: dict[str, dict[str, Any]] = {"free": {}, "constrained": {"guided_json": _ENDLESS}}
    speeds: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(rounds):
        load = prompts.sample_load(WORKLOADS["chat"], random.Random())
        for side, fields in sides.items():
            # The same lengths, but no prefix that the other side has left in the cache.
            load = prompts.with_new_words(load, random.Random())
            speeds[side].append(measure_url(url, model, [load], **fields)[0].tokens_per_second)
    for side, runs in speeds.items():
        print(f"{side}: {statistics.median(runs):.0f} tokens/s", [round(run) for run in runs])
    free, constrained = map(statistics.median, speeds.values())
    print(f"constrained / free = {constrained / free:.0%}")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with serving([*OCTAVO, arguments.model, "--disable-speculation"]) as (url, _):
        report_pauses(url)
        report_validity(url)
        report_speed(url, arguments.model, arguments.rounds)


if __name__ == "__main__":
    main()
