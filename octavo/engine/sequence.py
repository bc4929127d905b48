"""A request inside the engine."""

import functools
import hashlib
from array import array
from typing import TYPE_CHECKING, Any

from octavo.engine.fair_queue import Rank, group_of
from octavo.engine.sample.penalties import Penalties
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Logprobs, Request

if TYPE_CHECKING:
    from octavo.engine.sample.structured_output import Matcher

_digest = functools.partial(hashlib.blake2b, digest_size=16)


class Sequence:
    """There is no prefill or decode phase: each step lets `computed` catch up with `tokens`."""

    __slots__ = (
        "_hashes",
        "adapter",
        "blocks",
        "cache_salt",
        "cached",
        "computed",
        "export_from",
        "group",
        "id",
        "kv_payload",
        "length_at_start",
        "matcher",
        "max_tokens",
        "overtaken",
        "penalties",
        "preemptions",
        "prefill_seconds",
        "prompt_length",
        "prompt_logprobs",
        "rank",
        "sampling",
        "scored",
        "slot",
        "started",
        "state",
        "tenant",
        "tokens",
    )

    def __init__(self, request: Request) -> None:
        self.id, self.tenant, self.group = request.id, request.tenant, group_of(request)
        self.sampling, self.adapter = request.sampling, request.adapter
        self.cache_salt = request.cache_salt
        self.tokens = array("i", [*request.prompt, *request.output_tokens])
        self.prompt_length = len(request.prompt)
        self.computed = 0  # tokens whose keys and values are in `blocks`
        self.cached = 0  # prompt tokens that the prefix cache supplied
        self.blocks = array("i")
        self.slot = 0  # for recurrent state; no two running sequences have the same
        self.state: Any = None  # of a model with its own cache, or of speculation, while it runs
        self.max_tokens = request.sampling.max_tokens  # the engine may have room for fewer
        self._hashes: list[bytes] = []
        self.rank = Rank.of(request)
        self.overtaken = 0  # by later ones, while it did not fit
        self.length_at_start = len(self.tokens)  # when it last went from waiting to running
        self.matcher = request.matcher
        self.penalties = Penalties.of(request)
        # The positions whose logits have scored the prompt token after them.
        self.scored = 0 if request.sampling.prompt_logprobs else self.prompt_length - 1
        self.prompt_logprobs: list[Logprobs] = []
        self.preemptions = 0
        self.started = self.prefill_seconds = 0.0  # its first turn, and from then to a token
        self.export_from = request.export_from
        self.kv_payload = request.kv_payload  # until it is unpacked, or the one that is to go out

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def position(self) -> int:
        """Of the next token."""
        return len(self.tokens)

    @property
    def is_decoding(self) -> bool:
        """Whether a running sequence has generated a token since it last started."""
        return len(self.tokens) > self.length_at_start

    @property
    def is_scoring(self) -> bool:
        """Whether some of its prompt's log-probabilities are yet to be computed."""
        return self.scored < self.prompt_length - 1

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache, since their logits are not wanted."""
        return self.scored if self.is_scoring else len(self.tokens) - 1

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Names a full block by its adapter, its cache salt and all tokens up to its end.

        The hash is cryptographic, since a collision would leak text.
        """
        hashes = self._hashes
        while len(hashes) <= index:
            start = len(hashes) * block_size
            digest = _digest(hashes[-1] if hashes else self._root_hash())
            digest.update(self.tokens[start : start + block_size])
            hashes.append(digest.digest())
        return hashes[index]

    def _root_hash(self) -> bytes:
        return _digest(repr((self.adapter, self.cache_salt)).encode()).digest()


class DraftToken:
    """All that the draw needs of a sequence, as it would be after a token that is not yet drawn."""

    __slots__ = ("generated", "matcher", "penalties", "position", "sampling", "token")

    def __init__(self, before: "Drawing", token: int) -> None:
        self.token = token
        self.sampling: SamplingParams = before.sampling
        self.generated: int = before.generated + 1
        self.position: int = before.position + 1
        self.matcher: Matcher | None = before.matcher and before.matcher.after(token)
        self.penalties: Penalties | None = before.penalties and before.penalties.after(token)


Drawing = Sequence | DraftToken  # whose row of logits it is
