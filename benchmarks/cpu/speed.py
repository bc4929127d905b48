"""Measures throughput and TTFT against llama.cpp, OpenVINO, transformers and the bare engine.

python -m benchmarks.cpu.speed --llama-server PATH --gguf PATH

All of them take turns in one run, since a machine's speed drifts.
"""

import argparse
import functools
import platform
import random
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.common import libraries, servers
from benchmarks.common.arguments import make_parser
from benchmarks.common.workloads import Prompts, Result
from octavo.cli.bench.workloads import WARM_UP, WORKLOADS, BenchRequest, Load
from octavo.config.settings import Settings
from octavo.machine import usable_cores
from octavo.models.loader.source import ModelSource

ENGINE = "bare engine"
PEERS = "transformers", "llama-server", "openvino"
EVERY = tuple(WORKLOADS)
_OCTAVO_COLOUR = "#4a8df0"
_COLOURS = dict.fromkeys(PEERS, "#b9bec7") | {ENGINE: "#a9c8f5"}

# Where the CPU has bfloat16, OpenVINO's default computes in it. On some that beats its int8 path.
# Longer steps, float16 arithmetic, and activations unquantised or in larger groups were no faster.
OPENVINO_SETTINGS = [
    (256, {}),
    (256, {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}),
    (512, {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f16"}),
]
# llama-server's flags, each with the workloads that they suit. -kvu, -fa off with several streams
# and a bfloat16 file were no faster.
LLAMA_SETTINGS = [
    ("-np 1 -c 4096", ("solo",)),
    ("-np 1 -c 4096 -fa off", ("solo",)),
    ("-np 16 -c 49152", ("chat", "long")),
    ("-np 4 -c 12288", ("prefix",)),
]


@dataclass(frozen=True)
class Entry:
    """One system at one setting. On each workload, a system is credited with its best entry."""

    name: str
    setting: str
    measure: Callable[[list[Load]], list[Result]]
    workloads: tuple[str, ...] = EVERY


def entries(arguments: argparse.Namespace) -> list[Entry]:
    """Returns the entries that the command line asks for, with octavo's first."""
    model, gguf, partial = arguments.model, arguments.gguf, functools.partial

    def library(*call: object) -> Callable[[list[Load]], list[Result]]:
        return partial(libraries.isolated, *call)  # type: ignore[arg-type]

    if arguments.url:
        found = [Entry("server", arguments.url, partial(servers.measure_url, arguments.url, model))]
    else:
        served = gguf if arguments.serve_gguf else model
        found = []
        for kind in arguments.quantization:
            command = [*servers.OCTAVO, served, "--quantization", kind, "--disable-speculation"]
            name = "octavo" if arguments.serve_gguf else f"octavo, {kind}"
            found.append(Entry(name, "", partial(servers.measure_command, command, model)))
        if not arguments.no_engine:
            measure = library(libraries.measure_engine, served, arguments.quantization[0])
            found.append(Entry(ENGINE, "", measure))
    if "openvino" in arguments.peers:
        for step, properties in OPENVINO_SETTINGS:
            setting = " ".join([f"step {step}", *(f"{k}={v}" for k, v in properties.items())])
            measure = library(libraries.measure_openvino, gguf, properties, step)
            found.append(Entry("openvino", setting, measure))
    if "llama-server" in arguments.peers:
        for flags, workloads in LLAMA_SETTINGS:
            command = [
                arguments.llama_server,
                "-m",
                gguf,
                "-t",
                str(usable_cores()),
                *flags.split(),
            ]
            measure = partial(servers.measure_command, command, model)
            found.append(Entry("llama-server", flags, measure, workloads))
    if "transformers" in arguments.peers:
        # Without bfloat16 instructions, 16 bits win only where memory is the limit.
        for dtype, workloads in [
            ("float32", EVERY),
            ("bfloat16", EVERY if has_bfloat16() else ("solo",)),
        ]:
            if arguments.transformers_dtype in (None, dtype):
                measure = library(libraries.measure_transformers, model, dtype)
                found.append(Entry("transformers", dtype, measure, workloads))
    return found


def cpu_info() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def has_bfloat16() -> bool:
    return "bf16" in cpu_info()


def run(arguments: argparse.Namespace) -> dict[str, dict[Entry, list[Result]]]:
    """Runs every round, and returns the results by workload and entry."""
    folder = ModelSource(arguments.model).folder()
    prompts = Prompts(Tokenizer.from_file(str(folder / "tokenizer.json")))
    rng, all_entries = random.Random(arguments.seed), entries(arguments)
    results: dict[str, dict[Entry, list[Result]]] = {
        w: defaultdict(list) for w in arguments.workloads
    }
    workloads = {
        name: replace(each, requests=each.streams) if arguments.one_wave else each
        for name, each in WORKLOADS.items()
    }
    for turn in range(arguments.rounds):
        loads = {name: prompts.sample_load(workloads[name], rng) for name in results}
        for entry in all_entries:
            names = [
                w for w in results if w in entry.workloads and not is_far_behind(entry, results[w])
            ]
            if not names:
                continue
            warm_up = prompts.sample_load(WARM_UP, rng)
            if arguments.warm_prefix and "prefix" in names:
                warm_up.requests.append(
                    prefix_request(loads["prefix"].requests[0], workloads["prefix"].shared)
                )
            _, *measured = entry.measure([warm_up, *(loads[w] for w in names)])
            for name, result in zip(names, measured, strict=True):
                results[name][entry].append(result)
                speed = f"{result.tokens_per_second:.1f} tokens/s"
                print(
                    f"round {turn + 1}, {name}: {entry.name} {entry.setting} {speed}",
                    file=sys.stderr,
                )
    return results


def prefix_request(request: BenchRequest, words: int) -> BenchRequest:
    """Returns a request for only the shared prefix, which puts it in the prefix cache."""
    return BenchRequest(" ".join(request.text.split(" ")[: words + 1]), 1, request.ids[:words])


def is_far_behind(entry: Entry, results: dict[Entry, list[Result]]) -> bool:
    """Whether a peer's entry is too slow to run again: it would take most of the time."""
    speeds = {e: median(runs).tokens_per_second for e, runs in results.items() if e.name in PEERS}
    return entry in speeds and any(
        speeds[entry] < speed * (0.7 if other.name == entry.name else 0.5)
        for other, speed in speeds.items()
    )


def median(runs: list[Result]) -> Result:
    return Result(*map(statistics.median, zip(*map(astuple, runs), strict=True)))


def best_speeds(runs: dict[Entry, list[Result]]) -> dict[Entry, float]:
    """Returns the median tokens per second of each system's best entry."""
    speed = {entry: median(each).tokens_per_second for entry, each in runs.items()}
    best = {entry.name: entry for entry in sorted(runs, key=speed.__getitem__)}
    return {entry: speed[entry] for entry in runs if entry in best.values()}


def plot(results: dict[str, dict[Entry, list[Result]]], path: Path) -> None:
    """Writes a bar chart of throughput. A bar is the median, and a dot is one round."""
    from matplotlib.figure import Figure

    figure = Figure((2.6 * len(results) + 1, 2.3), layout="constrained")
    figure.supxlabel("Output tokens per second", fontsize=10)
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (workload, runs) in zip(panels, results.items(), strict=True):
        for entry, speed in best_speeds(runs).items():
            colour = _COLOURS.get(entry.name, _OCTAVO_COLOUR)
            bars = axes.barh(entry.name, speed, color=colour)
            axes.bar_label(bars, fmt="%.3g", label_type="center", fontsize=9)
            rounds = [run.tokens_per_second for run in runs[entry]]
            axes.plot(rounds, [entry.name] * len(rounds), "k.", markersize=3)
        axes.set_title(workload)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def report(results: dict[str, dict[Entry, list[Result]]]) -> None:
    named = re.search(r"model name\s*: (.*)", cpu_info())
    print(f"{named[1] if named else platform.machine()}, {usable_cores()} cores\n")
    print("| workload | system | tokens/s | first token, ms | longest gap, ms | setting |")
    print("|---|---|--:|--:|--:|---|")
    ratios = []
    for workload, runs in results.items():
        speed, best = best_speeds(runs), {}
        for entry in speed:
            best[entry.name] = entry
            middle = median(runs[entry])
            each = ", ".join(f"{run.tokens_per_second:.3g}" for run in runs[entry])
            print(
                f"| {workload} | {entry.name} | **{middle.tokens_per_second:.3g}** ({each}) | "
                f"{middle.first_token_ms:.0f} | {middle.longest_gap_ms:.0f} | {entry.setting} |"
            )
        ours = [entry for entry in speed if entry.name not in (*PEERS, ENGINE)]
        if peers := [entry for entry in speed if entry.name in PEERS]:
            fastest = max(peers, key=speed.__getitem__)
            for entry in ours:
                lead = f"{speed[entry] / speed[fastest]:.2f}x the fastest peer ({fastest.name})"
                ratios.append(f"{workload}: {entry.name} has {lead}")
        if ENGINE in best:
            share = speed[ours[0]] / speed[best[ENGINE]]
            ratios.append(f"{workload}: {ours[0].name} has {share:.0%} of the bare engine")
    print("", *ratios, sep="\n")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model, help="a hub id or a folder")
    parser.add_argument(
        "--quantization",
        nargs="+",
        default=[Settings().quantization],
        help="octavo's; each takes turns, and the bare engine has the first",
    )
    parser.add_argument("--url", help="measure this running server in octavo's place")
    parser.add_argument("--llama-server", help="the path of llama-server, built for this CPU")
    parser.add_argument("--gguf", help="the model as a GGUF file, for the peers")
    parser.add_argument("--serve-gguf", action="store_true", help="octavo serves that file too")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--transformers-dtype", choices=["float32", "bfloat16"], help="not both")
    parser.add_argument("--workloads", nargs="+", choices=EVERY, default=EVERY)
    parser.add_argument("--one-wave", action="store_true", help="one request for each stream")
    parser.add_argument("--warm-prefix", action="store_true", help="send it in the warm-up too")
    parser.add_argument("--no-engine", action="store_true", help="leave the bare engine out")
    parser.add_argument("--plot", type=Path, help="a picture to write")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, help="of the prompts, which are otherwise fresh")
    arguments = parser.parse_args()
    if "llama-server" in arguments.peers and not arguments.llama_server:
        parser.error("give --llama-server, or leave it out of --peers")
    if {"llama-server", "openvino"} & set(arguments.peers) and not arguments.gguf:
        parser.error("give --gguf, or leave llama-server and openvino out of --peers")
    if arguments.serve_gguf and len(arguments.quantization) > 1:
        parser.error("a GGUF file has its own quantisation")
    if arguments.url:
        arguments.url = arguments.url.rstrip("/").removesuffix("/v1")
    report(results := run(arguments))
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
