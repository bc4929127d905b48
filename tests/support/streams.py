"""Streaming clients that keep a server busy while a test kills, drains or scales it."""

import itertools
import json
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self


@dataclass
class Answer:
    """One streamed completion: its body, and what has come back so far. Times are monotonic."""

    body: dict[str, Any]
    sent: float = field(default_factory=time.monotonic)
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    id: str = ""
    fingerprints: set[str] = field(default_factory=set)
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    def read(self, url: str, headers: Mapping[str, str] | None = None) -> Self:
        """Sends the request and reads its stream. The fields fill in as the events come."""
        try:
            for event in _events(url, self.body, headers or {}):
                if "error" in event:
                    raise ValueError(event["error"])
                self.id, self.usage = event["id"], event.get("usage") or self.usage
                self.fingerprints |= set(filter(None, [event.get("system_fingerprint")]))
                for choice in event["choices"]:
                    self.arrivals.append(time.monotonic())
                    self.text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                    self.finish_reason = choice["finish_reason"]
            self.error = None if self.finish_reason else "the stream broke off"
        except Exception as error:
            self.error = repr(error)
        return self

    @property
    def gaps(self) -> list[float]:
        """The inter-token latencies, in seconds."""
        return [later - earlier for earlier, later in itertools.pairwise(self.arrivals)]


def _events(url: str, body: dict[str, Any], headers: Mapping[str, str]) -> Iterator[Any]:
    path = "chat/completions" if "messages" in body else "completions"
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}})
    request = urllib.request.Request(f"{url}/v1/{path}", content.encode(), dict(headers))
    with urllib.request.urlopen(request, timeout=900) as lines:
        yield from (json.loads(line[6:]) for line in lines if line.startswith(b"data: {"))


class Traffic:
    """Keeps `streams` requests open until the `with` block ends. `body_of(n)` is the nth body."""

    def __init__(self, url: str, streams: int, body_of: Callable[[int], dict[str, Any]]) -> None:
        self.answers: list[Answer] = []
        self._url, self._body_of, self._numbers = url, body_of, itertools.count()
        self._leaving = threading.Event()
        self._threads = [threading.Thread(target=self._run, daemon=True) for _ in range(streams)]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self._leaving.set()
        for thread in self._threads if kind is None else ():
            thread.join()

    def open(self) -> list[Answer]:
        """Returns the answers that have neither finished nor failed."""
        return [answer for answer in self.answers if not (answer.finish_reason or answer.error)]

    def flowing_since(self, moment: float) -> int:
        """Returns how many open streams have had a token since `moment`."""
        return sum(bool(answer.arrivals and answer.arrivals[-1] > moment) for answer in self.open())

    def errors(self) -> list[str]:
        return [answer.error for answer in self.answers if answer.error]

    def _run(self) -> None:
        while not self._leaving.is_set():
            self.answers.append(answer := Answer(self._body_of(next(self._numbers))))
            if answer.read(self._url).error:
                time.sleep(1)
