"""Runs a whole step as one row of tokens, with our paged attention in the model's own place."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from octavo.models.backends.transformers.stepper import Pretrained
from octavo.models.decoder import Inputs
from octavo_kernels.ops import CacheShape, Kind, Ops, Replay, Rows

# transformers makes masks only for a name that has a function for them, and serving needs none.
_SERVING, _TRACING = "octavo", "octavo_tracing"
_HARMLESS = "position_ids", "cache_position"
_TOKENS = 3  # in a trace
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


class NotPagedError(Exception):
    """The model needs something of its cache, or of attention, that the paged kind lacks."""


class CachePositionsError(NotPagedError):
    """Padding would move its positions too, perhaps only in texts too long for a trial."""


class Call(NamedTuple):
    """One of the times that a forward pass asks for attention."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int
    scale: float
    cap: float


@dataclass(frozen=True)
class _Mask:
    allows: Callable[..., Tensor]  # takes a row, a head, a query's position and a key's

    def __getitem__(self, parts: Any) -> "_Mask":
        if not all(part in (slice(None), slice(0, None)) for part in parts):
            raise TypeError("only a slice of everything leaves a mask as it is")
        return self


class _Elsewhere(transformers.DynamicCache):  # type: ignore[misc]
    """Keeps nothing, and claims to hold a long text."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self._length = length

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return self._length


class Paged:
    adapters: tuple[str, ...] = ()

    def __init__(
        self, pretrained: Pretrained, ops: Ops[Any, Any], vocabulary: int, context_length: int
    ) -> None:
        self.pretrained, self.ops, self.logits_width = pretrained, ops, vocabulary
        self.calls = _trace(pretrained, context_length)

    def shapes(self, block_size: int, dtype: torch.dtype) -> list[CacheShape]:
        counts = collections.Counter((call.kv_heads, call.head_dim) for call in self.calls)
        return [CacheShape(count, *sizes, block_size, dtype) for sizes, count in counts.items()]

    def bind(
        self,
        inputs: Inputs,
        caches: list[Any],
        logits: Rows,
        all_reduce: Callable[[Tensor], None] | None,
    ) -> Callable[[int], None]:
        """`caches` are in the order of `shapes`."""
        rows = functools.cache(
            lambda role, width: self.ops.rows(len(inputs.ids), width, inputs.rows, Kind.NARROW)
        )
        kinds = [(call.kv_heads, call.head_dim) for call in self.calls]
        order = sorted(range(len(kinds)), key=lambda index: kinds.index(kinds[index]))
        steps = [
            _Attention(self.ops, call, caches[order.index(index)], inputs, rows)
            for index, call in enumerate(self.calls)
        ]
        return functools.partial(self._forward, inputs, logits, steps)

    def _forward(self, inputs: Inputs, logits: Rows, steps: list["_Attention"], count: int) -> None:
        sampled, waiting = int(inputs.sampled), steps[::-1]
        with _attending(self.pretrained, _SERVING, lambda *a, **_: waiting.pop()(*a[:3])):
            found, _ = self.pretrained.forward(
                inputs.ids[None, :count].long(),
                inputs.sampled_rows[:sampled].long() if sampled else slice(1),
                None,
                use_cache=False,
                position_ids=inputs.batch.positions[None, :count].long(),
            )
        if waiting:
            raise NotPagedError("it skips attention layers for some tokens")
        logits.data[:sampled, : logits.width] = found[0, :sampled]


class _Attention:
    def __init__(
        self,
        ops: Ops[Any, Any],
        call: Call,
        cache: Any,
        inputs: Inputs,
        rows: Callable[[str, int], Rows],
    ) -> None:
        qkv = rows("qkv", (call.heads + 2 * call.kv_heads) * call.head_dim)
        out = rows("out", call.heads * call.head_dim)

        def calls() -> None:
            ops.rotary(qkv, None, None, 0.0, cache, inputs.batch)
            ops.attention(out, qkv, cache, inputs.batch, call.window, call.scale, call.cap)

        self._replay: Replay = ops.record(calls, len(inputs.ids))
        self._width = call.head_dim
        self._qkv, self._out = (
            each.data[None, :, : each.width].unflatten(2, (-1, call.head_dim))
            for each in (qkv, out)
        )

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes [1, heads, tokens, size], and gives [1, tokens, heads, size]."""
        count, size = values.shape[2:]
        parts = [
            part if part.shape[3] == self._width else pad(part, (0, self._width - part.shape[3]))
            for part in (queries, keys, values)
        ]
        torch.cat(parts, 1, out=self._qkv[:, :count].transpose(1, 2))
        self._replay(count)
        mixed: Tensor = self._out[:, :count, :, :size]
        return mixed.to(queries.dtype, copy=True, memory_format=torch.contiguous_format)


def _trace(pretrained: Pretrained, context_length: int) -> list[Call]:
    calls: list[Call] = []

    def note(queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **options: Any) -> Tensor:
        calls.append(_call(queries, keys, values, _window(mask, context_length), options))
        return _mix(queries, keys, values)

    ids = torch.arange(_TOKENS, device=pretrained.device)[None]
    run = functools.partial(pretrained.forward, ids + 3, slice(None), position_ids=ids)
    stateful = None
    with _attending(pretrained, _SERVING, _mix):
        try:
            without = run(None, use_cache=False)[0]
            far = run(_Elsewhere(context_length - _TOKENS), use_cache=True)[0]
        except Exception as error:  # from a layer that looks for its state
            stateful = error
    if not stateful and not far.allclose(without, 1e-3, 1e-3):
        raise CachePositionsError("it reads positions from its cache")
    with _attending(pretrained, _TRACING, note):
        try:
            run(None, use_cache=False, attention_mask=torch.ones_like(ids))
        except (TypeError, AttributeError) as error:  # from taking a _Mask for a tensor
            raise NotPagedError("it applies its attention mask itself") from error
    if not calls:
        raise NotPagedError("it does not use transformers' attention interface")
    if stateful:
        raise NotPagedError("its cache holds more than keys and values") from stateful
    return calls


def _mix(queries: Tensor, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> Tensor:
    """Any function of all three serves a trace."""
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(queries, keys, values, enable_gqa=True).transpose(1, 2).contiguous()


def _call(
    queries: Tensor, keys: Tensor, values: Tensor, window: int, options: dict[str, Any]
) -> Call:
    for name, value in options.items():
        if isinstance(value, Tensor) and name not in _HARMLESS:
            raise NotPagedError(f"its attention takes {name}")
    if any(part.shape[::2] != (1, _TOKENS) for part in (queries, keys, values)):
        raise NotPagedError("its attention does not have one key for each token")
    if keys.shape[1] != values.shape[1] or options.get("is_causal") is False:
        raise NotPagedError("its attention is not of the usual causal kind")
    scale = options.get("scaling") or queries.shape[3] ** -0.5
    size, cap = max(keys.shape[3], values.shape[3]), options.get("softcap") or 0
    return Call(queries.shape[1], keys.shape[1], size, window, float(scale), float(cap))


def _window(mask: Any, length: int) -> int:
    """How many keys a query sees, or 0 for all, from the function that its mask would be of."""
    if not isinstance(mask, _Mask):
        raise NotPagedError("it makes its attention masks itself")
    zero, keys = torch.zeros((), dtype=torch.int64), torch.arange(length)
    queries = torch.tensor([length - 1, length - 2, length // 2, length // 3, 1, 0])[:, None]
    allowed = mask.allows(zero, zero, queries, keys).cpu()
    window = int(allowed[0].sum())
    if not allowed.equal((keys <= queries) & (keys > queries - window)):
        raise NotPagedError("its mask is neither causal nor a sliding window")
    return window % length


@contextlib.contextmanager
def _attending(pretrained: Pretrained, name: str, attend: Callable[..., Tensor]) -> Iterator[None]:
    config = pretrained.model.config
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
    return _attend.get()(query, key, value, attention_mask, **options), None


transformers.AttentionInterface.register(_SERVING, _interface)
transformers.AttentionInterface.register(_TRACING, _interface)
transformers.AttentionMaskInterface.register(
    _TRACING, lambda **given: _Mask(given["mask_function"])
)
