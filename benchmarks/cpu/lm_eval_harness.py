"""Compares lm-evaluation-harness's scores through octavo with those through transformers.

python -m benchmarks.cpu.lm_eval_harness [--model MODEL]

It uses lm-eval's `local-completions` and `hf` backends, and needs `pip install 'lm-eval[api]'`.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, serving
from octavo.config.settings import Settings
from octavo.models.loader.source import ModelSource

_CAPITALS = {
    "France": "Paris",
    "Peru": "Lima",
    "Japan": "Tokyo",
    "Iceland": "Reykjavík",
    "Kenya": "Nairobi",
    "Ethiopia": "Addis Ababa",
    "Canada": "Ottawa",
    "Mongolia": "Ulaanbaatar",
    "Argentina": "Buenos Aires",
    "Malaysia": "Kuala Lumpur",
    "Norway": "Oslo",
    "Colombia": "Bogotá",
}


def write_task(folder: Path) -> dict[str, Any]:
    """Writes a multiple-choice data set, and returns its lm-eval task.

    Two examples come before each question, so that the choices share a cached prefix.
    """
    rng, lines = random.Random(0), []
    for country, capital in _CAPITALS.items():
        choices = rng.sample([city for city in _CAPITALS.values() if city != capital], 3)
        choices.insert(answer := rng.randrange(4), capital)
        question = f"Question: What is the capital of {country}?\nAnswer:"
        lines.append(json.dumps({"question": question, "choices": choices, "answer": answer}))
    (folder / "capitals.jsonl").write_text("\n".join(lines))
    return {
        "task": "capitals",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(folder / "capitals.jsonl"), "cache_dir": str(folder)},
        "test_split": "train",
        "fewshot_split": "train",
        "num_fewshot": 2,
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }


def score(task: dict[str, Any], backend: str, **options: Any) -> dict[tuple[str, str], Any]:
    """Maps each context and continuation to its log-likelihood, and whether it is greedy."""
    import lm_eval  # not among the development dependencies, and --help should work without it

    results = lm_eval.simple_evaluate(backend, options, [task], batch_size=8, device="cpu")
    print(f"{backend}: accuracy {results['results']['capitals']['acc,none']:.3f}")
    return {
        tuple(arguments): response
        for sample in results["samples"]["capitals"]
        for arguments, response in zip(sample["arguments"], sample["filtered_resps"], strict=True)
    }


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    model = parser.parse_args().model
    folder = ModelSource(model).pinned().weight_files()[0].parent
    with tempfile.TemporaryDirectory() as scratch:
        task = write_task(Path(scratch))
        with serving([*OCTAVO, model, "--quantization", "none"]) as (url, _):
            route = f"{url}/v1/completions"
            ours = score(task, "local-completions", model=str(folder), base_url=route)
        theirs = score(task, "hf", pretrained=str(folder), dtype="float32")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    gaps = [abs(ours[key][0] - theirs[key][0]) / len(tokenizer.encode(key[1])) for key in theirs]
    greedy = sum(ours[key][1] == theirs[key][1] for key in theirs)
    print(f"{len(gaps)} continuations: at most {max(gaps):.5f} apart per token")
    print(f"{greedy} agree on whether they are greedy")


if __name__ == "__main__":
    main()
