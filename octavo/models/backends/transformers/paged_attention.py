"""Gives a transformers model paged attention, through transformers' attention interface.

A whole step runs as one row of tokens, and the model keeps no cache. Its attention calls go to our
kernel, which knows from the batch which sequence each token belongs to. A trace at start finds each
call's sizes, and whether the model can run this way at all.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from octavo.models.backends.transformers.model import TransformersModel
from octavo.models.forward_context import AllReduce, Inputs, Passes
from octavo.models.kv_cache_spec import AttentionSpec, KVCacheAllocator, KVCacheSpec
from octavo_kernels.ops import Ops, Precision, Replay, Rows

# The two attention implementations that are registered with transformers. It makes masks only for
# one that has a mask function too, and serving needs no masks.
_SERVING, _TRACING = "octavo", "octavo_tracing"
_IGNORED_OPTIONS = "position_ids", "cache_position"  # tensors that attention may be given
_TRACE_TOKENS = 3
# The function that both implementations call.
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")

_Buffers = Callable[[str, int], Rows]  # gives the buffer that all layers share for a role and width


class NotPagedError(Exception):
    """The model needs something of its cache or of attention that paged attention lacks."""


class CachePositionsError(NotPagedError):
    """The model reads positions from its cache's length.

    Padding would shift those positions too, perhaps only in texts too long for the capability
    probe.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionCall(AttentionSpec):
    """One attention call in the model's forward pass: its KV cache spec, and its other options."""

    scale: float
    cap: float  # the soft cap of attention scores, or 0


@dataclass(frozen=True)
class _LazyMask:
    """What a traced model gets in place of a mask: the function that would define that mask."""

    allows: Callable[..., Tensor]  # takes a row, a head, a query's position and a key's

    def __getitem__(self, parts: Any) -> "_LazyMask":
        if not all(part in (slice(None), slice(0, None)) for part in parts):
            raise TypeError("only a slice of everything leaves a mask as it is")
        return self


class _FakeLongCache(transformers.DynamicCache):  # type: ignore[misc]
    """A cache that keeps nothing but reports a long text, to find models that read its length."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length


class PagedAttentionModel:
    """A transformers model with the interface that `ModelRunner` needs of a native one.

    The constructor raises `NotPagedError` for a model that cannot use paged attention.
    """

    spans, span_width = None, 0
    mtp = None

    def __init__(
        self, model: TransformersModel, ops: Ops[Any, Any], vocabulary: int, context_length: int
    ) -> None:
        self.model, self.ops, self.logits_width = model, ops, vocabulary
        self.adapters: list[str | None] = []
        self.calls = _trace(model, context_length)
        self.cache_specs: list[KVCacheSpec] = list(self.calls)

    def kv_cache(self, block_size: int, dtype: torch.dtype) -> KVCacheAllocator:
        """Returns the allocator of a paged KV cache for each attention call."""
        return KVCacheAllocator(self.ops, self.cache_specs, block_size, dtype)

    def bind(
        self,
        inputs: Inputs,
        caches: dict[KVCacheSpec, Any],
        logits: Rows,
        all_reduce: AllReduce | None,
    ) -> Passes:
        """Returns the forward pass on these buffers."""
        rows = functools.cache(
            lambda role, width: self.ops.rows(len(inputs.ids), width, inputs.rows, Precision.HALF)
        )
        layers = [_Attention(self.ops, call, caches[call], inputs, rows) for call in self.calls]
        return Passes(functools.partial(self._forward, inputs, logits, layers))

    def _forward(
        self, inputs: Inputs, logits: Rows, layers: list["_Attention"], count: int
    ) -> None:
        sampled, remaining = int(inputs.sampled), layers[::-1]
        with _use_attention(self.model, _SERVING, lambda *a, **_: remaining.pop()(*a[:3])):
            found, _ = self.model.forward(
                inputs.ids[None, :count].long(),
                inputs.sampled_rows[:sampled].long() if sampled else slice(1),
                None,
                use_cache=False,
                position_ids=inputs.batch.positions[None, :count].long(),
            )
        if remaining:
            raise NotPagedError("it skips attention layers for some tokens")
        logits.data[:sampled, : logits.width] = found[0, :sampled]


class _Attention:
    """Runs one of the model's attention calls on our kernel and that layer's paged KV cache."""

    def __init__(
        self, ops: Ops[Any, Any], call: AttentionCall, cache: Any, inputs: Inputs, rows: _Buffers
    ) -> None:
        qkv = rows("qkv", (call.heads + 2 * call.kv_heads) * call.head_dim)
        out = rows("out", call.heads * call.head_dim)

        batch = inputs.batch_of(call)

        def calls() -> None:
            # With no RoPE table, this only writes the keys and values into the cache.
            ops.rotary(qkv, None, None, 0.0, cache, batch)
            ops.attention(out, qkv, cache, batch, call.window, call.scale, call.cap)

        self._replay: Replay = ops.record(calls, len(inputs.ids))
        self._width = call.head_dim
        self._qkv, self._out = (
            each.data[None, :, : each.width].unflatten(2, (-1, call.head_dim))
            for each in (qkv, out)
        )

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attends. Takes [1, heads, tokens, size], and returns [1, tokens, heads, size].

        Heads that are smaller than the cache's, such as latent attention's values, are padded.
        """
        count, size = values.shape[2:]
        parts = [
            part if part.shape[3] == self._width else pad(part, (0, self._width - part.shape[3]))
            for part in (queries, keys, values)
        ]
        torch.cat(parts, 1, out=self._qkv[:, :count].transpose(1, 2))
        self._replay(count)
        attended: Tensor = self._out[:, :count, :, :size]
        return attended.to(queries.dtype, copy=True, memory_format=torch.contiguous_format)


def _trace(model: TransformersModel, context_length: int) -> list[AttentionCall]:
    """Runs the model on a few tokens and returns its attention calls, or raises `NotPagedError`."""
    calls: list[AttentionCall] = []

    def record(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any) -> Tensor:
        calls.append(_describe_call(queries, keys, values, _window(mask, context_length), options))
        return _plain_attention(queries, keys, values)

    ids = torch.arange(_TRACE_TOKENS, device=model.device)[None]
    run = functools.partial(model.forward, ids + 3, slice(None), position_ids=ids)
    state_error = None
    with _use_attention(model, _SERVING, _plain_attention):
        try:
            without = run(None, use_cache=False)[0]
            far = run(_FakeLongCache(context_length - _TRACE_TOKENS), use_cache=True)[0]
        except Exception as error:  # from a layer that looks for its state
            state_error = error
    if not state_error and not far.allclose(without, 1e-3, 1e-3):
        raise CachePositionsError("it reads positions from its cache")
    with _use_attention(model, _TRACING, record):
        try:
            run(None, use_cache=False, attention_mask=torch.ones_like(ids))
        except (TypeError, AttributeError) as error:  # from taking a _LazyMask for a tensor
            raise NotPagedError("it applies its attention mask itself") from error
    if not calls:
        raise NotPagedError("it does not use transformers' attention interface")
    if state_error:
        raise NotPagedError("its cache holds more than keys and values") from state_error
    return calls


def _plain_attention(queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
    """Attends without a mask. A trace only needs some function of all three tensors."""
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(queries, keys, values, enable_gqa=True).transpose(1, 2).contiguous()


def _describe_call(
    queries: Tensor, keys: Tensor, values: Tensor, window: int, options: dict[str, Any]
) -> AttentionCall:
    """Describes a traced attention call, or raises `NotPagedError` if our kernel cannot do it."""
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _IGNORED_OPTIONS:
            raise NotPagedError(f"its attention takes {name}")
    if any(part.shape[::2] != (1, _TRACE_TOKENS) for part in (queries, keys, values)):
        raise NotPagedError("its attention does not have one key for each token")
    if keys.shape[1] != values.shape[1] or options.get("is_causal") is False:
        raise NotPagedError("its attention is not of the usual causal kind")
    scale = options.get("scaling") or queries.shape[3] ** -0.5
    size, cap = max(keys.shape[3], values.shape[3]), options.get("softcap") or 0
    heads, kv_heads = queries.shape[1], keys.shape[1]
    return AttentionCall(heads, kv_heads, size, window, scale=float(scale), cap=float(cap))


def _window(mask: Any, length: int) -> int:
    """Returns the sliding window of a mask over `length` tokens, or 0 if it is fully causal."""
    if not isinstance(mask, _LazyMask):
        raise NotPagedError("it makes its attention masks itself")
    zero, keys = torch.zeros((), dtype=torch.int64), torch.arange(length)
    queries = torch.tensor([length - 1, length - 2, length // 2, length // 3, 1, 0])[:, None]
    allowed = mask.allows(zero, zero, queries, keys).cpu()
    window = int(allowed[0].sum())
    if not allowed.equal((keys <= queries) & (keys > queries - window)):
        raise NotPagedError("its mask is neither causal nor a sliding window")
    return 0 if window == length else window


@contextlib.contextmanager
def _use_attention(
    model: TransformersModel, name: str, attend: Callable[..., Tensor]
) -> Iterator[None]:
    """Switches the model to the attention implementation `name`, which then calls `attend`."""
    config = model.model.config
    before, config._attn_implementation = config._attn_implementation, name
    token = _attend.set(attend)
    try:
        yield
    finally:
        _attend.reset(token)
        config._attn_implementation = before


def _interface(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. It returns no attention weights."""
    return _attend.get()(query, key, value, attention_mask, **options), None


transformers.AttentionInterface.register(_SERVING, _interface)
transformers.AttentionInterface.register(_TRACING, _interface)
transformers.AttentionMaskInterface.register(
    _TRACING, lambda **given: _LazyMask(given["mask_function"])
)
