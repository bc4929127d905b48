"""The sampling parameters: how a request's tokens are sampled.

A field declared with `_tunable` becomes, with no more code, a field of every generating route and
a key of generation_config.json and `override_generation_config`. A logits processor gives a new
field its effect: see sample/logits_processors.py.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

TokenSequences = frozenset[tuple[int, ...]]
# Which scores a sampled token's logprobs report. The last four are vLLM's. See sample/logprobs.py.
LogprobsMode = Literal[
    "before_temperature", "raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
]

MAX_TOP_LOGPROBS = 20
GREEDY_BELOW = 1e-5  # a temperature below this means greedy decoding


class ThinkingBudget(NamedTuple):
    """A limit on the tokens of the reasoning that an answer begins with."""

    tokens: int
    start: bytes  # the tags around the reasoning
    end: bytes
    is_open: bool  # whether the prompt already has the start tag


def _tunable(default: float, minimum: float, maximum: float | None = None) -> Any:
    """Declares a number that clients and generation configs may set, within these bounds."""
    return field(default=default, metadata={"ge": minimum, "le": maximum})


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """The sampling settings of one sequence, with every default filled in."""

    max_tokens: int  # 0 only computes the prompt
    temperature: float = _tunable(1.0, 0, 1e6)
    top_p: float = _tunable(1.0, 0, 1)
    top_k: int = _tunable(0, -1)  # 0 and -1 keep all tokens
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    min_tokens: int = 0  # before a stop token may come
    min_p: float = _tunable(0.0, 0, 1)
    repetition_penalty: float = _tunable(1.0, 0.01, 100)  # over the prompt and the answer
    presence_penalty: float = _tunable(0.0, -2, 2)  # over the answer
    frequency_penalty: float = _tunable(0.0, -2, 2)  # over the answer
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # alternatives for each token; None asks for no logprobs
    prompt_logprobs: bool = False  # whether the prompt's tokens get logprobs too
    suppress_tokens: frozenset[int] = frozenset()
    begin_suppress_tokens: frozenset[int] = frozenset()  # as the answer's first token
    bad_words: TokenSequences = frozenset()  # banned within the answer
    bad_sequences: TokenSequences = frozenset()  # banned even if they begin in the prompt
    thinking_budget: ThinkingBudget | None = None
    logprobs_mode: LogprobsMode = "before_temperature"
