"""Compares the front end's CPU time for a request with that of another checkout of octavo.

python -m benchmarks.cluster.request_cost OTHER_CHECKOUT

Both servers stay up and take turns, on streamed chats of about four tokens from a one-layer random
model. Each process's idle rate is subtracted, and the figures are medians of the turns.
"""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import random_model
from benchmarks.common.arguments import make_parser
from benchmarks.common.frontend_load import STAGES, FrontEnd, Load
from benchmarks.common.servers import OCTAVO, serving

_LOADS = Load(1, 50, 4), Load(8, 50, 4), Load(8, 1000, 4)
_TURNS, _SECONDS = 3, 4


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("other", type=Path, help="a checkout with its own .venv")
    commands = OCTAVO, [str(parser.parse_args().other / ".venv/bin/octavo"), "serve"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        random_model.save(folder, random_model.TINY_SHAPE)
        flags = folder, "--threads", "1", "--disable-speculation"
        servers = [stack.enter_context(serving([*command, *flags])) for command in commands]
        fronts = [FrontEnd(url, psutil.Process(pid)) for url, pid in servers]
        for front in fronts:
            front.measure(_LOADS[1], 2, 0)
        idle = [front.measure(Load(0, 0, 0), _SECONDS).cpu for front in fronts]
        print("| streams | prompt | checkout | CPU µs a request |", " | ".join(STAGES), "|")
        for load in _LOADS:
            turns = [[each.measure(load, _SECONDS, 0.5) for each in fronts] for _ in range(_TURNS)]
            totals = []
            for index, name in enumerate(["this", "other"]):
                costs = [(turn[index].cpu - idle[index]) / turn[index].requests for turn in turns]
                stages = 1e6 * np.median(costs, axis=0)
                totals.append(stages.sum())
                figures = " | ".join(f"{figure:.0f}" for figure in (totals[-1], *stages))
                print(f"| {load.streams} | {load.prompt_words} | {name} | {figures} |")
            print(f"| | | ratio | {totals[0] / totals[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
