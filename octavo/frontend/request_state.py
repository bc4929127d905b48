"""The one record of a request's state, from tokenisation to its last delta.

A request has one id. An engine sees each of its choices as a sequence, whose id is derived from
it: `{request id}-{choice index}.{attempt}`. The attempt is there so that late output from a
generator that was given up on is not mistaken for output of the new one.
"""

import asyncio
import enum
from dataclasses import dataclass, field, replace

from octavo.engine.types import Request
from octavo.frontend.choice import Choice
from octavo.frontend.request_stats import RequestStats
from octavo.frontend.types import Generation
from octavo.routing.retries import Retries


class RequestStatus(enum.Enum):
    """Where a request is. Failover takes it from SUBMITTED or RUNNING back to WAITING."""

    WAITING = enum.auto()  # with no generator: new, or between two attempts
    SUBMITTED = enum.auto()  # sent to a generator, which has not yet acked it
    RUNNING = enum.auto()  # acked: that generator's engine has it
    FINISHED = enum.auto()  # every choice has ended, or the request failed or was abandoned


@dataclass(eq=False)
class RequestState:
    """All that the ingress knows of a request, which is enough for any generator to resume it."""

    generation: Generation  # what the caller reads
    stats: RequestStats
    adapter: str | None
    status: RequestStatus = RequestStatus.WAITING
    # By index, the choices whose last text is not yet written.
    choices: dict[int, Choice] = field(default_factory=dict)
    # By index, each choice as an engine first gets it.
    engine_requests: list[Request] = field(default_factory=list)
    fingerprint: str | None = None  # of the generator that gave its first token
    attempt: int = 0
    retries: Retries = field(default_factory=Retries)
    refused_since: float | None = None  # set while generators keep refusing it
    # The call whose loss means a failover: its own until the ack, then the stream the ack names.
    stream_id: str | None = None
    # Sequences that ended before the ack, when there was not yet a replica to abort them on.
    pending_aborts: list[str] = field(default_factory=list)
    # Set once a response can begin: a generator has taken the request, or it has ended.
    accepted: asyncio.Event = field(default_factory=asyncio.Event)
    # Set once the current attempt has brought output, or is over.
    attempt_settled: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def id(self) -> str:
        return self.generation.id

    @property
    def generating(self) -> bool:
        """Whether any choice still needs tokens from an engine."""
        return any(choice.finish_reason is None for choice in self.choices.values())

    def sequence_id(self, index: int) -> str:
        return f"{self.id}-{index}.{self.attempt}"

    def begin_attempt(self) -> list[Request]:
        """Returns the sequences to submit: each unfinished choice, with its tokens so far."""
        requests = []
        for index, choice in self.choices.items():
            if choice.finish_reason is None:
                first = self.engine_requests[index]
                prompt_logprobs = first.sampling.prompt_logprobs and not choice.output_tokens
                requests.append(
                    replace(
                        first,
                        id=self.sequence_id(index),
                        sampling=replace(first.sampling, prompt_logprobs=prompt_logprobs),
                        output_tokens=tuple(choice.output_tokens),
                        fingerprint=self.fingerprint,
                    )
                )
        self.status, self.stream_id = RequestStatus.SUBMITTED, requests[0].id
        self.attempt_settled = asyncio.Event()
        return requests

    def end_attempt(self) -> None:
        """Gives up on the present generator. Any further output from it is ignored."""
        self.status, self.stream_id = RequestStatus.WAITING, None
        self.attempt += 1
        self.attempt_settled.set()

    def note_output(self) -> None:
        """Records progress. Output comes on a shared stream, and may precede the ack."""
        self.retries.note_progress()
        self.refused_since = None
        self.accepted.set()
        self.attempt_settled.set()


def parse_sequence_id(sequence_id: str) -> tuple[str, int]:
    """Returns the request's id and the choice's index."""
    request_id, _, rest = sequence_id.partition("-")
    return request_id, int(rest.partition(".")[0])
