"""The records that go into the engine and come out of it. Importing this needs no torch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from octavo.engine.sampling_params import SamplingParams
from octavo.errors import InternalError, RequestError
from octavo.models.vision.types import VectorType

if TYPE_CHECKING:
    from octavo.engine.sample.structured_output import Matcher

    Refusal = RequestError
else:
    # RPC reads the annotations at run time. Most processes have no use for the import above, and
    # a field of type `RequestError` would be rebuilt as that class, not as its subclass.
    Matcher = Refusal = Any

FinishReason = Literal["stop", "length", "abort", "error"]
# Where draft tokens come from. "mtp" is multi-token prediction, by the model's own draft layers.
Proposer = Literal["ngram", "grammar", "draft_model", "mtp"]
MAX_WAITING = 2048  # requests in one queue, however short they are
MASKED_LOGPROB = -9999.0  # the log-probability of a masked token, since JSON has no infinity
VERSION_REPLACED = "version_replaced"  # the error code of an answer that no generator can resume


class RoutingHints(NamedTuple):
    """A client's wishes about which replica runs its request."""

    key: bytes | None = None  # a hash of its routing key
    worker: int | None = None  # the index of a replica in its pool
    prefill_priority: int | None = None  # replaces the request's priority on the prefill replica


class KVPayload(NamedTuple):
    """The KV blocks that a prefill replica sends to a decode replica: a prompt's last blocks."""

    first: int  # the index of its first block in the sequence's block table
    # For each rank, [layers, blocks, bytes]: arrays, or once received perhaps a pinned tensor.
    shards: list[Any]
    cached_tokens: int  # prompt tokens that the prefill replica's prefix cache supplied
    seconds: float = 0.0  # how long the prefill took
    hybrid_shards: list[Any] | None = None  # likewise: a window's blocks, or a recurrent state


class EmbeddingSpan(NamedTuple):
    """Vectors that the model reads in place of a run of prompt tokens, such as an image's."""

    start: int  # the position of the first of those tokens
    length: int
    vectors: bytes  # [length, width]
    dtype: VectorType
    content_hash: bytes  # stands for the vectors in the prefix cache, so must be cryptographic
    columns: int = 0  # of the grid that the tokens form, for multimodal RoPE

    @property
    def end(self) -> int:
        return self.start + self.length


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate: a tokenized prompt and how to sample after it."""

    id: str
    prompt: list[int]
    sampling: SamplingParams
    priority: int = 0  # lower runs first
    grammar: str | None = None  # in llguidance's form
    matcher: "Matcher | None" = None  # the generator makes it from `grammar` and `sampling`
    output_tokens: tuple[int, ...] = ()  # after a failover, what the lost generator produced
    fingerprint: str | None = None  # set on admission; after a failover, the next must match it
    route: RoutingHints = RoutingHints()  # noqa: RUF009
    export_from: int | None = None  # asks for a KV payload of the prompt's blocks from this index
    kv_payload: KVPayload | None = None  # from a prefill replica, for all tokens but the last
    adapter: str | None = None  # the name of a LoRA adapter
    group: str = ""  # names the client's call that it is part of; groups share the batch fairly
    tenant: str = ""  # names the API key that sent it
    cache_salt: str = ""  # only requests with the same salt share cached blocks
    spans: tuple[EmbeddingSpan, ...] = ()  # in order; they need `enable_embedding_spans`


class Logprobs(NamedTuple):
    """The log-probability of one token, and of the likeliest tokens at its position."""

    logprob: float
    top_logprobs: list[tuple[int, float]]  # the likeliest ids, with their log-probabilities
    rank: int = 1  # one more than the number of likelier tokens


class DraftCount(NamedTuple):
    """How many draft tokens were proposed, and how many of those were accepted."""

    proposed: int = 0
    accepted: int = 0


class Output(NamedTuple):
    """A request's next tokens. A stop token is included."""

    id: str
    tokens: list[int]
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None
    error_type: type[RequestError] = InternalError
    logprobs: tuple[Logprobs, ...] = ()  # one for each token
    prompt_logprobs: tuple[Logprobs, ...] = ()  # in the first output, from the second token on
    kv_payload: KVPayload | None = None
    preemptions: int = 0  # so far
    prefill_seconds: float = 0.0  # from when it first ran to its first token
    drafts: dict[Proposer, DraftCount] | None = None  # so far
    fingerprint: str | None = None  # the request's, in its first output


@dataclass(frozen=True)
class RuntimeInfo:
    """Describes a loaded engine, with every `auto` setting resolved."""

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
    optimized: bool = True  # False if the native backend runs on the slow reference ops
    cuda_graphs: bool = False
    ranks: int = 1  # `weight_bytes` is their sum, and `threads` what each has
    cache: str = "paged"  # or "own", where the model keeps one of its own, or "none"
    batched: bool = True  # whether requests share a forward pass
    prefix_caching: bool = True
    state_slots: int = 0  # for recurrent layers: one for each running request, and snapshots
    window_blocks: int = 0  # for sliding window layers, if they have a pool of their own
    adapters: tuple[str, ...] = ()
    speculation: str | None = None  # "lookup" for n-grams alone, or with them "model" or "mtp"
    report: Any = None  # from a model that brings its own FP8 runtime, as JSON values
    startup_seconds: dict[str, float] | None = None  # of a generator, by stage


@dataclass(frozen=True)
class EngineStats:
    """A snapshot of an engine's queues and counters, for metrics and autoscaling."""

    running: int
    waiting: int
    used_blocks: int
    preemptions: int
    admitted: int  # requests admitted so far
    admissions: int  # batches of arrivals so far, refused ones included
    cuda_allocated_bytes: int
    waiting_tokens: int
    uncomputed_tokens: int  # of the prompts that are running
    prefilled_tokens: int  # computed only for their keys and values
    received_blocks: int


@dataclass(frozen=True)
class Ack:
    """A generator's reply to submitted requests: their output stream, or why it refused them."""

    stream_id: str
    refusal: Refusal | None = None
    replica: str = ""
