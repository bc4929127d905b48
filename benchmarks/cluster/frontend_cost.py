"""Measures the front end's CPU cost as generators are added, and estimates it for 100 GPUs.

python -m benchmarks.cluster.frontend_cost

The front end is the proxy, the ingress, the tokenizer, the detokenizer and the routing table. The
generators' model is a timer. Each stage's CPU time, less its idle rate, is
fitted to a cost for each request, update and chunk. An update is one message on a generator's
output stream, and a chunk is one event that a client gets.
"""

import itertools
import math
from typing import Any

import numpy as np

from benchmarks.common.arguments import make_parser
from benchmarks.common.frontend_load import (
    STAGES,
    FrontEnd,
    Load,
    timer_cluster,
)
from benchmarks.common.timer_graph import GPU_STREAMS, GPU_TOKENS

_UNITS = "request", "update", "chunk"
_PROMPT, _ANSWER, _STREAMS = 1000, 300, 16  # the last is for each generator
# For the fit, on the most generators: few streams to an update, and short answers.
_OTHER_LOADS = Load(32, _PROMPT, _ANSWER), Load(64, _PROMPT, _ANSWER), Load(32, _PROMPT, 24)
_UPDATES_A_SECOND = 20  # on one output stream, at `stream_interval_ms: 50`
_SECONDS, _BUSY, _GPUS = 15, 0.7, 100


def _updates(streams: int, generators: int, ingresses: int = 1) -> float:
    """Returns the updates in a second, from the pairs of generator and ingress that are in use."""
    pairs = generators * ingresses
    return _UPDATES_A_SECOND * pairs * (1 - (1 - 1 / pairs) ** streams)


def _fit(units: Any, seconds: Any) -> Any:
    """Fits a cost to each unit by non-negative least squares, trying each subset of the units."""
    best = math.inf, np.zeros(len(_UNITS))
    for kept in itertools.product([0.0, 1.0], repeat=len(_UNITS)):
        costs = np.linalg.lstsq(units * kept, seconds, rcond=None)[0] * kept
        if costs.min() >= 0 and (error := np.square(units @ costs - seconds).sum()) < best[0]:
            best = error, costs
    return best[1]


def _processes(costs: dict[str, Any], idle: dict[str, float]) -> dict[str, int]:
    """Returns how many processes each stage needs for `_GPUS` GPUs, if each is `_BUSY`."""
    streams, requests = _GPUS * GPU_STREAMS, _GPUS * GPU_TOKENS / _ANSWER
    chunks = streams * _UPDATES_A_SECOND + 3 * requests

    def needed(stage: str, ingresses: int) -> int:
        units = requests, _updates(streams, _GPUS, ingresses), chunks
        return math.ceil(float(costs[stage] @ units) / (_BUSY - idle[stage]))

    ingresses = next(count for count in itertools.count(1) if needed("Ingress", count) <= count)
    return {stage: needed(stage, ingresses) for stage in STAGES}


def main() -> None:
    make_parser(__doc__).parse_args()
    units, spent = [], []
    print("| generators | streams | answer | tokens/s | CPU µs a token |", " | ".join(STAGES), "|")
    for generators in 1, 4, 16:
        with timer_cluster(generators, ingress_replicas=1) as nodes:
            front = FrontEnd(nodes.url, nodes.process)
            front.measure(Load(4 * generators, _PROMPT, 20), 1)  # makes the connections
            idle = front.measure(Load(0, 0, 0), _SECONDS).cpu
            loads = [Load(_STREAMS * generators, _PROMPT, _ANSWER)]
            for load in [*loads, *_OTHER_LOADS] if generators == 16 else loads:
                found = front.measure(load, _SECONDS)
                units.append([found.requests, _updates(load.streams, generators), found.chunks])
                spent.append(found.cpu - idle)
                each = 1e6 * spent[-1] / found.tokens
                cells = generators, load.streams, load.answer_tokens, round(found.tokens)
                figures = (f"{figure:.1f}" for figure in (each.sum(), *each))
                print("|", " | ".join([*map(str, cells), *figures]), "|", flush=True)
    costs = {s: _fit(np.array(units), np.array(spent)[:, i]) for i, s in enumerate(STAGES)}
    processes = _processes(costs, dict(zip(STAGES, idle, strict=True)))
    print("\n| CPU µs for each |", " | ".join(_UNITS), f"| processes for {_GPUS} GPUs |")
    for stage, cost in costs.items():
        print("|", stage, *(f"| {1e6 * each:.0f}" for each in cost), "|", processes[stage], "|")
    errors = np.array(units) @ sum(costs.values()) / np.array(spent).sum(axis=1) - 1
    print(f"\n{sum(processes.values())} processes in all, each {_BUSY:.0%} busy.")
    print("The fit's error on each load:", ", ".join(f"{error:+.0%}" for error in errors))


if __name__ == "__main__":
    main()
