"""Compares answers about images with transformers', and times both, with the real SmolVLM.

python -m benchmarks.cpu.images [parity] [speed]

`parity` asks about 12 drawn images through the three chat protocols. `speed` runs four chats at
once, of two turns each, and then sends an image of 2.5 billion pixels.
"""

import base64
import time
import urllib.error
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from benchmarks.common import servers
from benchmarks.common.arguments import run_parts
from tests.support import images
from tests.support.real_models import SMOLVLM

QUESTION, FOLLOW_UP = "Describe this image.", "Which colours does it have?"
_CHATS, _TOKENS, _PARITY_TOKENS = 4, 48, 24
_PHOTO = 640, 480  # 13 tiles
_SIZES = [_PHOTO, *((800 + 20 * n, 200) for n in range(6)), *((150, 700 + n) for n in range(5))]
Chat = list[dict[str, Any]]
helpers: Any = images  # the tests' helpers have no types


def answers_by_protocol(url: str, image: Any) -> list[str]:
    asked = {"temperature": 0, "max_tokens": _PARITY_TOKENS}
    chat = servers.post(
        f"{url}/v1/chat/completions", asked | {"messages": [helpers.about(image, text=QUESTION)]}
    )
    parts = [{"type": "input_image", "image_url": helpers.data_url(image)}]
    parts += [{"type": "input_text", "text": QUESTION}]
    body = {"input": [{"role": "user", "content": parts}], "max_output_tokens": _PARITY_TOKENS}
    response = servers.post(f"{url}/v1/responses", body | {"temperature": 0})
    data = base64.b64encode(helpers.saved(image)).decode()
    source = {"type": "base64", "media_type": "image/png", "data": data}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    message = servers.post(
        f"{url}/v1/messages", asked | {"messages": [{"role": "user", "content": blocks}]}
    )
    return [
        chat["choices"][0]["message"]["content"],
        response["output"][0]["content"][0]["text"],
        message["content"][0]["text"],
    ]


def parity() -> None:
    reference, equal = helpers.load_smolvlm(), 0
    with servers.serving([*servers.OCTAVO, SMOLVLM, "--quantization", "none"]) as (url, _):
        for seed, size in enumerate(_SIZES):
            image = helpers.draw(seed, size)
            messages = [helpers.about(image, text=QUESTION)]
            expected = helpers.greedy_answer(*reference, messages, [image], _PARITY_TOKENS)
            found = answers_by_protocol(url, image)
            equal += found.count(expected)
            print(f"{found.count(expected)} of 3 equal {expected!r}", *set(found) - {expected})
    print(f"{equal} of 36 answers equal transformers'")


def two_turns(answer: Callable[[list[Chat], list[Any]], list[str]], seed: int) -> list[float]:
    """Returns the seconds that all chats take over a new image, and then over a follow-up."""
    drawn = [helpers.draw(seed + index, _PHOTO) for index in range(_CHATS)]
    chats, seconds = [[helpers.about(image, text=QUESTION)] for image in drawn], []
    for _ in range(2):
        start = time.perf_counter()
        texts = answer(chats, drawn)
        seconds.append(time.perf_counter() - start)
        for chat, text in zip(chats, texts, strict=True):
            chat += {"role": "assistant", "content": text}, {"role": "user", "content": FOLLOW_UP}
    return seconds


def with_transformers(dtype: torch.dtype) -> Callable[[list[Chat], list[Any]], list[str]]:
    """Answers all chats in one batch. `generate` keeps nothing from one turn for the next."""
    model, processor = helpers.load_smolvlm(dtype)
    processor.tokenizer.padding_side = "left"

    def answer(chats: list[Chat], drawn: list[Any]) -> list[str]:
        texts = [helpers.prompt_of(processor, chat) for chat in chats]
        inputs = processor(
            text=texts, images=[[each] for each in drawn], return_tensors="pt", padding=True
        )
        lengths = {"min_new_tokens": _TOKENS, "max_new_tokens": _TOKENS}
        ids = model.generate(**inputs.to(dtype), do_sample=False, **lengths)
        return list(processor.batch_decode(ids[:, -_TOKENS:], skip_special_tokens=True))

    answer([[helpers.about(line := helpers.draw(0, (800, 100)))]], [line])  # to warm up
    return answer


def speed() -> None:
    seconds = {}
    with servers.serving([*servers.OCTAVO, SMOLVLM]) as (url, _), ThreadPoolExecutor(4) as pool:

        def ask(chat: Chat) -> str:
            body = {"messages": chat, "temperature": 0, "max_tokens": _TOKENS, "ignore_eos": True}
            answer = servers.post(f"{url}/v1/chat/completions", body)
            return str(answer["choices"][0]["message"]["content"])

        ask([helpers.about(helpers.draw(0, (800, 100)))])
        seconds["octavo"] = two_turns(lambda chats, _: list(pool.map(ask, chats)), 100)
        with servers.stream_beside(url) as longest_gap:
            ask([helpers.about(helpers.draw(1, _PHOTO))])
            print(f"A stream's longest gap beside a new image: {longest_gap():.0f} ms")
        huge, start = [helpers.about(helpers.huge_png(50_000))], time.perf_counter()
        try:
            print("A PNG of 50,000 by 50,000 was answered:", ask(huge))
        except urllib.error.HTTPError as error:
            milliseconds = 1e3 * (time.perf_counter() - start)
            print(f"A PNG of 50,000 by 50,000: HTTP {error.code} in {milliseconds:.0f} ms")
    for dtype in torch.bfloat16, torch.float32:
        seconds[f"transformers, {dtype}"] = two_turns(with_transformers(dtype), 100)
    print("| Seconds for four chats | New images | Follow-up |\n|---|--:|--:|")
    for name, (first, second) in seconds.items():
        print(f"| {name} | {first:.1f} | {second:.1f} |")
    ours, *peers = seconds.values()
    ratios = (min(peer[turn] for peer in peers) / ours[turn] for turn in range(2))
    print("| The lead | {:.2f}x | {:.1f}x |".format(*ratios))


if __name__ == "__main__":
    run_parts(__doc__, {"parity": parity, "speed": speed})
