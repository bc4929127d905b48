"""What goes into the engine and what comes out."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from octavo.errors import RequestError

FinishReason = Literal["stop", "length", "abort", "error"]
MOST_WAITING = 2048  # requests in one queue, however short


@dataclass(frozen=True, slots=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: list[int]
    sampling: SamplingParams


class Output(NamedTuple):
    """A request's next tokens. The token that stops it is among them."""

    id: str
    tokens: list[int]
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None


@dataclass(frozen=True)
class Runtime:
    """What really runs."""

    device: str
    backend: str
    kernels: str
    quantization: str
    weight_bytes: int
    kv_cache_dtype: str
    threads: int
    block_size: int
    num_blocks: int
    checkpoint_format: str | None = None  # of one that was stored quantised
    cuda_graphs: bool = False
    failed_kernels: dict[str, str] = field(default_factory=dict)  # the reference runs these ops


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    used_blocks: int
    preemptions: int
    admitted: int  # requests
    admissions: int  # the batches that they came in
    cuda_allocated_bytes: int


@dataclass(frozen=True)
class Receipt:
    """A generator's answer to a request: whose call carries its output, or why it has none."""

    carrier: str
    refusal: RequestError | None = None
