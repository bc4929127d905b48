"""Measures each quantisation's KL divergence and perplexity, against float32 transformers.

python -m benchmarks.cpu.quality [--model MODEL] [--text FILE] [--only NAME...] [--gguf FILE...]
"""

from pathlib import Path

from benchmarks.common.arguments import make_parser
from octavo.models.loader.source import DEFAULT_MODEL
from tests.support.quality import GPU_ACTIVATIONS, SETTINGS, measure, python_manual


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    names = [*SETTINGS, GPU_ACTIVATIONS]
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--gguf", nargs="+", default=[], help="files of the same model, to add")
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else python_manual()
    results = measure(arguments.model, text, [*arguments.only, *arguments.gguf])
    print("| quantization | mean KL | perplexity | same top token | MB |\n|---|--:|--:|--:|--:|")
    for name, q in results.items():
        figures = f"{q.mean_kl:.3g} | {q.perplexity_change:+.2%} | {q.same_top_token:.1%}"
        print(f"| {name} | {figures} | {q.weight_bytes / 1e6:.1f} |")


if __name__ == "__main__":
    main()
