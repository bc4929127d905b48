"""Measures a small chat's time to first token (TTFT), alone and beside one large request.

python -m benchmarks.server.fairness [--model MODEL] [--octavo EXECUTABLE ...] [--rounds N]
"""

import contextlib
import http.client
import json
import random
import statistics
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, serving
from octavo.config.settings import Settings
from tests.support.waiting import until

Body = dict[str, Any]
_HEADERS = {"Content-Type": "application/json"}
_SMALL_POOL = ["--num-blocks", "256"]
_HEAD_START = 2.0  # seconds for which the large request runs before the chat is sent
_TIMEOUT = 60  # seconds


def _ids(rng: random.Random, count: int) -> list[int]:
    return rng.choices(range(1000, 10_000), k=count)


# Each case has the server's flags, and makes a large request that is in no cache.
_CASES: dict[str, tuple[list[str], Callable[[random.Random], Body] | None]] = {
    "nothing": ([], None),
    "1,024 prompts of 16 tokens": (
        [],
        lambda rng: {"prompt": [_ids(rng, 16) for _ in range(1024)], "max_tokens": 64},
    ),
    "1,024 prompts of 2 tokens": (
        [],
        lambda rng: {"prompt": [_ids(rng, 2) for _ in range(1024)], "max_tokens": 64},
    ),
    "one prompt of 8,000 tokens": (
        [],
        lambda rng: {"prompt": _ids(rng, 8000), "max_tokens": 64},
    ),
    "`n: 128` in a pool of 256 blocks": (
        _SMALL_POOL,
        lambda rng: {"prompt": _ids(rng, 30), "n": 128, "max_tokens": 200},
    ),
}


@contextlib.contextmanager
def _posted(url: str, path: str, body: Body) -> Iterator[http.client.HTTPConnection]:
    """Sends a streamed request. Leaving the block hangs up, which aborts it."""
    address = urllib.parse.urlsplit(url).netloc
    with contextlib.closing(http.client.HTTPConnection(address, timeout=_TIMEOUT)) as connection:
        connection.request("POST", path, json.dumps(body | {"stream": True}), _HEADERS)
        yield connection


def _open_sequences(url: str) -> int:
    with urllib.request.urlopen(f"{url}/engine/snapshot") as response:
        generators = json.load(response)["generators"]
    return sum(len(each["running"]) + each["waiting_count"] for each in generators)


def chat_ttft(url: str, rng: random.Random) -> float:
    """Returns a small chat's TTFT in seconds: infinite if it is refused or waits over a minute."""
    question = f"What is {rng.randrange(1000)} plus {rng.randrange(1000)}?"
    body = {"messages": [{"role": "user", "content": question}], "max_tokens": 8, "temperature": 0}
    start = time.perf_counter()
    with (
        _posted(url, "/v1/chat/completions", body) as connection,
        connection.getresponse() as lines,
    ):
        for line in lines:
            if (seconds := time.perf_counter() - start) > _TIMEOUT:
                break
            choices = json.loads(line[6:]).get("choices") if line.startswith(b"data: {") else None
            if choices and choices[0]["delta"].get("content"):
                return seconds
    return float("inf")


def measure(url: str, large: Body | None, rng: random.Random) -> float:
    """Returns the TTFT of a chat that is sent while the `large` request runs."""
    until(lambda: not _open_sequences(url))
    if large is None:
        return chat_ttft(url, rng)
    with _posted(url, "/v1/completions", large | {"ignore_eos": True}):
        until(lambda: _open_sequences(url), _TIMEOUT)
        time.sleep(_HEAD_START + rng.random())  # to arrive at any point of a step
        return chat_ttft(url, rng)


def report(octavo: str, model: str, rounds: int) -> None:
    print(f"\n{octavo}\n\n| Beside | median TTFT, s | longest, s |\n|---|--:|--:|")
    rng = random.Random(0)
    for flags in [], _SMALL_POOL:
        with serving([octavo, "serve", model, *flags]) as (url, _):
            chat_ttft(url, rng)
            for name, (needed, make) in _CASES.items():
                if needed == flags:
                    larges = [make(rng) if make else None for _ in range(rounds)]
                    times = [measure(url, large, rng) for large in larges]
                    median = statistics.median(times)
                    print(f"| {name} | {median:.2f} | {max(times):.2f} |", flush=True)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    parser.add_argument("--octavo", nargs="+", default=OCTAVO[:1], help="executables to compare")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for octavo in arguments.octavo:
        report(octavo, arguments.model, arguments.rounds)


if __name__ == "__main__":
    main()
