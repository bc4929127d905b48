"""An HTTP request inside the pipeline, with all that another generator needs to go on with it."""

import asyncio
from dataclasses import replace

from octavo.engine.types import MAX_STRIKES, Request
from octavo.frontend.choice import Choice
from octavo.frontend.request_stats import RequestStats
from octavo.frontend.types import Generation

_MAX_LOSSES = 32


class Flight:
    """A choice's key never changes. To an engine it goes by a new id on each attempt."""

    def __init__(
        self, generation: Generation, adapter: str | None, request_stats: RequestStats
    ) -> None:
        self.generation, self.adapter, self.request_stats = generation, adapter, request_stats
        self.choices: dict[str, Choice] = {}  # those whose last text is not yet written
        self.labels: dict[str, str] = {}  # the client's names for them
        self.fingerprint: str | None = None  # of the generator that gave its first token
        self.attempt = 0
        self.call: str | None = None  # named after its first request; None between attempts
        self.stream_id: str | None = None
        self.dropped: list[str] = []  # ids that ended before the receipt, too early to abort
        self.accepted = asyncio.Event()
        self.heard = asyncio.Event()  # this attempt has brought output, or is over
        self.unplaced_since: float | None = None  # while generators turn down its resumption
        self._requests: dict[str, Request] = {}
        self._strikes = self._losses = 0

    @property
    def generating(self) -> bool:
        return any(choice.finish_reason is None for choice in self.choices.values())

    @property
    def suspect(self) -> bool:
        """A request that kills its generator looks just like those that shared its batch."""
        return self._strikes > 1

    def add(self, choice: Choice, request: Request, label: str | None) -> None:
        self.choices[request.id], self._requests[request.id] = choice, request
        if label:
            self.labels[request.id] = label

    def engine_id(self, key: str) -> str:
        return f"{key}.{self.attempt}"

    def begin_attempt(self) -> list[Request]:
        requests = []
        for key, choice in self.choices.items():
            if choice.finish_reason is None:
                first = self._requests[key]
                prompt_logprobs = first.sampling.prompt_logprobs and not choice.output_tokens
                requests.append(
                    replace(
                        first,
                        id=self.engine_id(key),
                        sampling=replace(first.sampling, prompt_logprobs=prompt_logprobs),
                        output_tokens=tuple(choice.output_tokens),
                        fingerprint=self.fingerprint,
                        adapter=self.adapter,
                    )
                )
        self.call, self.heard = requests[0].id, asyncio.Event()
        return requests

    def end_attempt(self) -> None:
        self.attempt, self.call, self.stream_id = self.attempt + 1, None, None
        self.heard.set()

    def note_output(self) -> None:
        self._strikes, self.unplaced_since = 0, None
        self.accepted.set()  # tokens may overtake their receipt
        self.heard.set()

    def note_loss(self) -> bool:
        """Returns whether it may be tried again."""
        self._strikes, self._losses = self._strikes + 1, self._losses + 1
        return self._strikes < MAX_STRIKES and self._losses < _MAX_LOSSES


def key_of(engine_id: str) -> str:
    return engine_id.rpartition(".")[0]
