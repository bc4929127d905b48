"""Measures what sizing a step's prefill by time gains in smoothness, and costs in speed and TTFT.

python -m benchmarks.cpu.prefill_pacing [--model MODEL] [--one-wave]

Pacing has no setting, so this runs on the bare engine. Both ways take turns on the same requests.
"""

import random
import statistics
from dataclasses import astuple, replace
from unittest import mock

from tokenizers import Tokenizer

from benchmarks.common.arguments import make_parser
from benchmarks.common.libraries import drive_engine
from benchmarks.common.workloads import Prompts
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS
from octavo.engine import prefill_pacer
from octavo.engine.config import EngineConfig
from octavo.engine.startup.build import load_engine
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource

_STEP_SECONDS = {"paced": prefill_pacer.MIN_STEP_SECONDS, "unpaced": 3600.0}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--one-wave", action="store_true", help="one request for each stream")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    source, chat, rng = ModelSource(arguments.model), WORKLOADS["chat"], random.Random(0)
    prompts = Prompts(Tokenizer.from_file(str(source.folder() / "tokenizer.json")))
    chat = replace(chat, requests=chat.streams) if arguments.one_wave else chat
    config = EngineConfig(source, disable_speculation=True, disable_prefix_caching=True)
    engine = load_engine(config)
    drive_engine(engine, [prompts.sample_load(WARM_UP, rng)])
    runs: dict[str, list[tuple[float, ...]]] = {way: [] for way in _STEP_SECONDS}
    for turn in range(arguments.rounds):
        load = prompts.sample_load(chat, rng)
        for way in sorted(runs, reverse=turn % 2 == 1):
            with mock.patch.object(prefill_pacer, "MIN_STEP_SECONDS", _STEP_SECONDS[way]):
                runs[way].append(astuple(drive_engine(engine, [load])[0]))
    runs["median ratio"] = [
        tuple(a / b for a, b in zip(*pair, strict=True))
        for pair in zip(*runs.values(), strict=True)
    ]
    print("| | tokens/s | first token, ms | longest gap, ms |\n|---|--:|--:|--:|")
    for way, rows in runs.items():
        medians = (f"{statistics.median(column):.4g}" for column in zip(*rows, strict=True))
        print("|", " | ".join([way, *medians]), "|")


if __name__ == "__main__":
    main()
