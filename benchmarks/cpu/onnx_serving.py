"""Serves ONNX exports, and checks their streamed greedy text against that of torch.

python -m benchmarks.cpu.onnx_serving [--model NAME]
"""

import json
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, serving
from octavo.models.loader.source import DEFAULT_MODEL
from tests.support.onnx_exports import export, quantize, save_hybrid

_QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
    "I have three apples and buy five more, then give two to a friend. How many are left, and why?",
]
_TOKENS = 48


def _greedy(model: Any, tokenizer: Any, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**given, do_sample=False, max_new_tokens=_TOKENS)
    return str(tokenizer.decode(ids[0, given["input_ids"].shape[1] :], skip_special_tokens=True))


def _stream(url: str, question: str) -> list[str]:
    messages = [{"role": "user", "content": question}]
    body = {"messages": messages, "temperature": 0, "max_new_tokens": _TOKENS}
    with urllib.request.urlopen(f"{url}/chat/stream", json.dumps(body).encode()) as response:
        events = response.read().decode().removesuffix("\n\n").split("\n\n")
    *pieces, done = (
        "\n".join(line.removeprefix("data: ") for line in event.split("\n"))
        for event in events
        if not event.startswith(":")
    )
    if done != "[DONE]":
        raise RuntimeError(f"the stream ended with {done}")
    return pieces


def _compare(folder: Path, name: str, expected: list[str]) -> bool:
    with serving([*OCTAVO, "--model", str(folder), "--onnx-file", name]) as (url, _):
        alone = [_stream(url, question) for question in _QUESTIONS]
        with ThreadPoolExecutor(len(_QUESTIONS)) as pool:
            together = list(pool.map(partial(_stream, url), _QUESTIONS))
    same = [
        sum("".join(pieces) == text for pieces, text in zip(answers, expected, strict=True))
        for answers in (alone, together)
    ]
    size = sum(file.stat().st_size for file in folder.glob(f"onnx/{name}.onnx*"))
    print(
        f"{folder.name} {name}, {size / 1e6:.0f} MB, {sum(map(len, alone))} events: of "
        f"{len(expected)} answers, {same[0]} are torch's alone and {same[1]} at once\n"
        f"  {''.join(alone[0])[:80]!r}",
        flush=True,
    )
    return min(same) == len(expected)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    name = parser.parse_args().model
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    real = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as root:
        folder, small = Path(root, Path(name).name), Path(root, "hybrid")
        hybrid = save_hybrid(small, len(tokenizer))
        real.config.save_pretrained(folder)
        real.generation_config.save_pretrained(folder)
        matches = []
        for model, place in (real, folder), (hybrid, small):
            tokenizer.save_pretrained(place)
            export(model, place / "onnx/model.onnx", fused=True)
            expected = [_greedy(model, tokenizer, question) for question in _QUESTIONS]
            matches.append(_compare(place, "model", expected))
            if model is real:
                quantize(place / "onnx/model.onnx", place / "onnx/model_q4.onnx")
                _compare(place, "model_q4", expected)
    if not all(matches):
        raise SystemExit("an unquantised graph differs from torch")


if __name__ == "__main__":
    main()
