"""What `LLM` returns, in vLLM's shapes."""

from dataclasses import dataclass

from octavo.api.protocols.common.writer import Blocks
from octavo.frontend.types import Delta, Generation, TokenLogprob


@dataclass(frozen=True, slots=True)
class Logprob:
    """One token's score at one position."""

    logprob: float
    rank: int
    decoded_token: str


PositionLogprobs = dict[int, Logprob]  # by id: the position's own token, and then the likeliest


@dataclass(frozen=True)
class ToolCall:
    """A call of one of a chat's tools."""

    name: str
    arguments: str  # JSON


@dataclass
class CompletionOutput:
    """One answer. `token_ids` has every token that was sampled, an end token too."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[PositionLogprobs] | None  # one for each of `token_ids`
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: str | int | None  # the caller's stop string or stop token that ended it
    reasoning: str  # of a chat; `text` has neither this nor the tool calls
    tool_calls: list[ToolCall]


@dataclass
class RequestOutput:
    """One prompt's answers."""

    request_id: str
    prompt: str | None  # if it was given as text
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    system_fingerprint: str | None
    finished: bool = True


def request_output(generation: Generation, choices: list[Delta]) -> RequestOutput:
    """Translates the finished choices of one prompt."""
    (request,), scores = generation.requests, choices[0].prompt_logprobs
    outputs = []
    for choice in choices:
        is_scored = request.top_logprobs is not None
        is_asked_stop = isinstance(choice.stop, str) or choice.stop in request.stop_token_ids
        output = CompletionOutput(
            choice.index,
            choice.text(),
            choice.tokens,
            list(map(_by_id, choice.logprobs)) if is_scored else None,
            sum(each.logprob or 0.0 for each in choice.logprobs) if is_scored else None,
            choice.finish_reason,
            choice.stop if is_asked_stop else None,
            choice.text("reasoning"),
            [ToolCall(each.name, each.text) for each in Blocks.of(choice) if each.kind == "call"],
        )
        outputs.append(output)
    return RequestOutput(
        generation.id,
        request.prompt if isinstance(request.prompt, str) else None,
        generation.prompt_ids[0],
        [None, *map(_by_id, scores[1:])] if scores else None,
        outputs,
        generation.usage.cached_tokens,
        generation.fingerprint,
    )


def _by_id(position: TokenLogprob) -> PositionLogprobs:
    return {
        id: Logprob(logprob, rank, token.decode(errors="replace"))
        for (id, token, logprob), rank in position.ranked()
    }
