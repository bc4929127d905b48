"""What goes into the engine and what comes out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from octavo.engine.sampling_params import SamplingParams
from octavo.errors import InternalError, RequestError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from octavo.engine.sample.structured_output import Matcher

FinishReason = Literal["stop", "length", "abort", "error"]
MAX_WAITING = 2048  # requests in one queue, however short
MASKED_LOGPROB = -9999.0  # the log-probability of a masked token, since JSON has no infinity
HEARTBEAT_SECONDS = 2.0  # a carrier with nothing to say sends an empty list this often


class RoutingHints(NamedTuple):
    """What a client says of where a request runs."""

    key: bytes | None = None  # a hash of its routing key
    worker: int | None = None  # a replica's place among those of its pool
    prefill_priority: int | None = None  # if not the request's own


class KVPayload(NamedTuple):
    """KV blocks on their way from a prefill replica, up to the last of a sequence."""

    first: int  # the place of the first in that sequence
    shards: "list[NDArray[np.uint8]]"  # for each rank, [layers, blocks, bytes]
    cached_tokens: int
    seconds: float = 0.0  # that computing them took


@dataclass(frozen=True, slots=True)
class Request:
    id: str
    prompt: list[int]
    sampling: SamplingParams
    priority: int = 0  # lower runs first
    grammar: str | None = None  # in llguidance's form
    matcher: "Matcher | None" = None  # the generator makes it from `grammar` and `sampling`
    output_tokens: tuple[int, ...] = ()  # by a generator that was lost
    fingerprint: str | None = None  # that generator's, without which the answer would differ
    route: RoutingHints = RoutingHints()  # noqa: RUF009
    export_from: int | None = None  # the first of the prompt's blocks to put in a parcel
    kv_payload: KVPayload | None = None  # for all tokens but the last
    adapter: str | None = None  # the name of a LoRA adapter
    group: str = ""  # names the HTTP request that it is part of; groups share the batch fairly
    tenant: str = ""  # names the API key that sent it
    cache_salt: str = ""  # only requests with the same salt share cached blocks


class Logprobs(NamedTuple):
    logprob: float
    top_logprobs: list[tuple[int, float]]  # the likeliest ids, with their log-probabilities


class Output(NamedTuple):
    """A request's next tokens. The token that stops it is among them."""

    id: str
    tokens: list[int]
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    error_type: type[RequestError] = InternalError
    logprobs: tuple[Logprobs, ...] = ()  # one for each token
    prompt_logprobs: tuple[
        Logprobs, ...
    ] = ()  # from the prompt's second token on, in the first output
    kv_payload: KVPayload | None = None
    preemptions: int = 0  # so far
    prefill_seconds: float = 0.0  # from its first turn to its first token


@dataclass(frozen=True)
class RuntimeInfo:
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
    dtype: str  # of what is not quantised
    checkpoint_format: str | None = None  # of one that was stored quantised
    cuda_graphs: bool = False
    ranks: int = 1  # `weight_bytes` is their sum, and `threads` what each has
    cache: str = "paged"  # or "own", where the model keeps one of its own, or "none"
    batched: bool = True  # whether requests share a forward pass
    prefix_caching: bool = True
    state_slots: int = 0  # for recurrent layers, one for each running request
    adapters: tuple[str, ...] = ()
    speculation: str | None = None  # "lookup", or "model" with a draft model beside that
    report: Any = None  # from a model that brings its own FP8 runtime, as JSON values


@dataclass(frozen=True)
class EngineStats:
    running: int
    waiting: int
    used_blocks: int
    preemptions: int
    admitted: int  # requests
    admissions: int  # the batches that they came in
    cuda_allocated_bytes: int
    waiting_tokens: int
    uncomputed_tokens: int  # of the prompts that are running
    prefilled_tokens: int  # computed only for their keys and values
    received_blocks: int


@dataclass(frozen=True)
class Ack:
    """A generator's answer to a call's requests: which call carries their output, or why none."""

    stream_id: str
    fingerprint: str
    refusal: RequestError | None = None
    replica: str = ""
