"""Turns the JSON files of `./run gpu` into the manual's tables and the GEMM's tile choices.

python -m benchmarks.gpu.report DIR [--write]

It prints the tables. With --write it also puts them in docs/reference/benchmarks.md, and the
fastest tiles in the kernels' tuned_tiles.json. A rehearsal has no times, and gives only its checks.
"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.common.arguments import make_parser
from benchmarks.gpu.suite import ROOT, STAGES

Stage = dict[str, Any]
_MARKS = "<!-- begin: benchmarks.gpu.report -->", "<!-- end: benchmarks.gpu.report -->"
_MIN_GAIN = 1.03  # over the rule's choice; less may be noise
_TABLE_TOKENS = 1, 64, 256, 2048


def summary(stages: dict[str, Stage]) -> Iterator[str]:
    first = next((stage for stage in stages.values() if "card" in stage), {})
    versions = ", ".join(f"{name} {each}" for name, each in first.get("versions", {}).items())
    yield f"{first.get('card', 'An unknown card')}, with {versions}."
    rows = []
    for name, stage in stages.items():
        checks = stage.get("checks", [])
        passed = stage.get("tests", {}).get("passed", 0) + sum(c["passed"] for c in checks)
        failed = sum(not check["passed"] for check in checks)
        rows.append([name, stage["status"], stage.get("seconds", ""), passed, failed])
    yield _table(["stage", "status", "seconds", "checks passed", "failed"], rows)


def engine_tables(stage: Stage) -> Iterator[str]:
    if not (limits := stage.get("limits")):
        return
    peak = limits["fp8_flops"] or limits["bf16_flops"]
    yield f"Its limits: {limits['bytes_per_second'] / 1e12:.2f} TB/s and {peak / 1e12:.0f} TFLOP/s."
    peers = {
        (row["shape"], row["streams"]): row["seconds"] for row in stage.get("transformers", [])
    }
    layers = {row["shape"]: row["layers"] for row in stage.get("engines", [])}
    rows = []

    def add(row: Stage, name: str, tokens: int, share: str, peer: float | None) -> None:
        shape, seconds = f"{row['shape']}, {layers[row['shape']]} layers", row["seconds"]
        speed = f"{1e3 * seconds:.2f}", f"{tokens / seconds:.0f}", share, _ratio(peer, seconds)
        rows.append([shape, name, *speed])

    for row in stage.get("decode", []):
        share = row["bytes"] / row["seconds"] / limits["bytes_per_second"]
        name = f"decode of {row['streams']}, the longest at {row['longest']}"
        # transformers is timed only on the first step of each size, whose contexts are equal.
        peer = peers.pop((row["shape"], row["streams"]), None)
        add(row, name, row["streams"], f"{share:.0%} of bandwidth", peer)
    for row in stage.get("prefill", []):
        share, peer = row["flops"] / row["seconds"] / peak, peers.get((row["shape"], 0))
        add(row, f"prefill of {row['tokens']}", row["tokens"], f"{share:.0%} of peak", peer)
    yield _table(["shape", "step", "ms", "tokens/s", "of the limit", "over transformers"], rows)
    if probes := stage.get("scaled_mm_probes"):
        same = sum(probe["same_bits"] for probe in probes)
        yield f"`torch._scaled_mm` gave our kernel's bits in {same} of {len(probes)} probes."


def sweep_tables(stage: Stage) -> Iterator[str]:
    layers: dict[tuple[str, int], list[Stage]] = {}
    for row in stage.get("gemm", []):
        if row["tokens"] in _TABLE_TOKENS and "peer_seconds" in row:
            layers.setdefault((row["shape"], row["tokens"]), []).append(row)
    rows = []
    for (shape, tokens), each in sorted(layers.items()):
        served, peer, fastest = (
            sum(row.get(f"{name}_seconds", 0) for row in each)
            for name in ("served", "peer", "fastest_peer")
        )
        best = sum(_best(row)[1] for row in each)
        ratios = [_ratio(peer, served), _ratio(fastest, served), _ratio(peer, best)]
        rows.append([shape, tokens, f"{1e6 * served:.1f}", *ratios])
    heads = ["shape", "tokens", "a layer's dense projections, µs", "speed over torch's GEMM"]
    yield _table([*heads, "over it with fast accumulation", "with the best tiles"], rows)

    rows = []
    for row in stage.get("attention", []):
        mix = "; ".join(f"{count} x {new} at {end}" for count, new, end in row["mix"])
        ours, others = row["planned_seconds"], ("peer", "all_split", "none_split")
        ratios = [_ratio(row[f"{name}_seconds"], ours) for name in others]
        rows.append([row["shape"], mix, f"{1e6 * ours:.1f}", *ratios])
    heads = ["shape", "attention: sequences x tokens at context", "µs", "speed over SDPA"]
    yield _table([*heads, "over splitting all", "over splitting none"], rows)

    rows = [
        [
            r["kernel"],
            r["tokens"],
            f"{1e6 * r['seconds']:.1f}",
            _ratio(r["peer_seconds"], r["seconds"]),
        ]
        for r in stage.get("small_kernels", [])
    ]
    yield _table(["kernel", "tokens", "µs", "speed over plain torch"], rows)


def tile_choices(stage: Stage) -> dict[str, Any]:
    """Returns the entries of tuned_tiles.json for one card."""
    return {row["key"]: _best(row)[0] for row in stage.get("gemm", [])}


def _best(row: Stage) -> tuple[dict[str, Any], float]:
    """Returns a GEMM's fastest choice among those with the right bits, and its seconds."""
    rule = row["tiles"][0]
    best = min((each for each in row["tiles"] if each["same_bits"]), key=lambda e: e["seconds"])
    if best["seconds"] * _MIN_GAIN > rule["seconds"]:
        best = rule
    by_torch = bool(row.get("scaled_mm_same_bits")) and row["scaled_mm_seconds"] < best["seconds"]
    seconds = row["scaled_mm_seconds"] if by_torch else best["seconds"]
    return {"tile": best["tile"], "scaled_mm": by_torch}, seconds


def _ratio(peer: float | None, ours: float) -> str:
    return f"{peer / ours:.2f}" if peer else ""


def _table(heads: list[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path, help="what was given to --out")
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout to write to")
    arguments = parser.parse_args()
    files = {name: arguments.folder / f"{name}.json" for name in STAGES}
    stages = {name: json.loads(file.read_bytes()) for name, file in files.items() if file.exists()}
    if not stages:
        sys.exit(f"{arguments.folder} has no results of ./run gpu")
    parts, sweep = list(summary(stages)), stages.get("sweep", {})
    rehearsal = any(stage["rehearsal"] for stage in stages.values())
    if not rehearsal:
        for name in "engine", "blocks", "low_bit":
            parts += engine_tables(stages.get(name, {}))
        parts += sweep_tables(sweep)
    print(text := "\n\n".join(parts))
    if not arguments.write:
        return
    if rehearsal:
        sys.exit("These results are from a rehearsal, so nothing was written.")
    page = arguments.root / "docs/reference/benchmarks.md"
    between, section = re.compile(".*".join(_MARKS), re.DOTALL), f"\n{text}\n".join(_MARKS)
    page.write_text(between.sub(lambda _: section, page.read_text("utf-8")), "utf-8")
    if choices := tile_choices(sweep):
        file = arguments.root / "kernels/octavo_kernels/gpu/gemm/tuned_tiles.json"
        table = json.loads(file.read_bytes())
        table[sweep["card"]] = table.get(sweep["card"], {}) | choices
        file.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
