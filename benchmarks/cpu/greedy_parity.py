"""Checks that the server's greedy text equals that of transformers, alone and in a batch.

python -m benchmarks.cpu.greedy_parity MODEL [FLAG...]

Flags after the model are passed to `octavo serve`.
"""

import argparse
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import transformers

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, post, serving
from tests.support.quality import python_manual

_PROMPTS, _TOKENS = 16, 64


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="for octavo serve")
    options = parser.parse_args()
    name, trust = options.model, "--trust-remote-code" in options.flags
    transformers.logging.disable_progress_bar()
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, trust_remote_code=trust
    )
    words = python_manual().split()
    prompts = [" ".join(words[500 * index :][: 3 + 25 * index]) for index in range(_PROMPTS)]

    def generate(prompt: str) -> str:
        given = tokenizer(prompt, return_tensors="pt")
        ids = model.generate(**given, do_sample=False, max_new_tokens=_TOKENS)
        return str(tokenizer.decode(ids[0, given.input_ids.shape[1] :], skip_special_tokens=True))

    expected = list(map(generate, prompts))
    with serving([*OCTAVO, name, *options.flags]) as (url, _), ThreadPoolExecutor(_PROMPTS) as pool:

        def complete(prompt: str) -> str:
            body = {"prompt": prompt, "temperature": 0, "max_tokens": _TOKENS}
            return str(post(f"{url}/v1/completions", body)["choices"][0]["text"])

        with urllib.request.urlopen(f"{url}/health") as response:
            print(json.load(response)["runtime"])
        found = {"at once": list(pool.map(complete, prompts)), "alone": [*map(complete, prompts)]}
    for way, texts in found.items():
        same = sum(text == wanted for text, wanted in zip(texts, expected, strict=True))
        print(f"{way}: {same} of {_PROMPTS} texts of up to {_TOKENS} tokens are transformers'")
    if any(texts != expected for texts in found.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
