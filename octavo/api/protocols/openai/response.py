"""OpenAI's chat and text completions, and its errors."""

from octavo.api.errors import openai_error
from octavo.api.protocols.common.events import DONE, Block, Blocks, data
from octavo.api.protocols.common.fields import read_arguments
from octavo.api.protocols.openai.request import ChatBody, Completion
from octavo.api.protocols.openai.tools import CUSTOM_INPUT
from octavo.errors import RequestError
from octavo.frontend.types import Delta, Generation, TokenLogprob, Usage
from octavo.tokenizer.types import Json


def chat_logprobs(scores: list[TokenLogprob]) -> list[Json]:
    def entry(token: bytes, logprob: float) -> Json:
        return {"token": _printable(token), "logprob": logprob, "bytes": list(token)}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top_logprobs]}
        for token, _, logprob, top_logprobs, ends in scores
        if logprob is not None and not ends
    ]


class CompletionWriter:
    _prefix, _whole, _chunk = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: Completion, generation: Generation) -> None:
        self._options, self._generation = body.stream_options, generation
        self._scored = generation.requests[0].top_logprobs is not None
        self._with_ids, self._n = body.return_token_ids, body.n
        self._begun: set[int] = set()  # the choices that have been given their prompt's ids

    def whole(self, choices: list[Delta]) -> Json:
        entries = [self._choice(choice, self._content(choice)) for choice in choices]
        return self._envelope(self._whole, entries) | {"usage": _usage(self._generation.usage)}

    def event(self, delta: Delta) -> str:
        return self._send(self._choice(delta, self._content(delta)))

    def end(self) -> str:
        if not self._options.include_usage:
            return DONE
        usage = {"usage": _usage(self._generation.usage)}
        return data(self._envelope(self._chunk, []) | usage) + DONE

    def error(self, error: RequestError) -> str:
        return data(openai_error(error))

    def _content(self, delta: Delta) -> Json:
        content: Json = {"text": delta.text()} | self._token_ids(delta.tokens)
        if self._with_ids and delta.index not in self._begun:
            self._begun.add(delta.index)
            content["prompt_token_ids"] = self._generation.prompt_ids[delta.index // self._n]
        return content

    def _token_ids(self, tokens: list[int]) -> Json:
        return {"token_ids": tokens} if self._with_ids else {}

    def _logprobs(self, scores: list[TokenLogprob]) -> Json:
        # An end token has its entry: harnesses ask for one token, and then drop the last entry.
        return {
            "tokens": [_printable(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [
                None
                if logprob is None
                else {_printable(t): value for t, value in [*top_logprobs, (token, logprob)]}
                for token, _, logprob, top_logprobs, _ in scores
            ],
            "text_offset": [score.offset for score in scores],
        }

    def _choice(self, delta: Delta, content: Json) -> Json:
        return {
            "index": delta.index,
            **content,
            "logprobs": self._logprobs(delta.logprobs) if self._scored else None,
            "finish_reason": delta.finish_reason,
        }

    def _send(self, choice: Json) -> str:
        chunk, options = self._envelope(self._chunk, [choice]), self._options
        if options.continuous_usage_stats:
            chunk["usage"] = _usage(self._generation.usage)
        elif options.include_usage:
            chunk["usage"] = None
        return data(chunk)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        generation = self._generation
        return {
            "id": generation.requests[0].label or f"{self._prefix}-{generation.id}",
            "object": kind,
            "created": int(generation.started),
            "model": generation.model,
            **({"system_fingerprint": generation.fingerprint} if generation.fingerprint else {}),
            "choices": choices,
        }


class ChatWriter(CompletionWriter):
    _prefix, _whole, _chunk = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._blocks: list[Blocks] = []  # of the choices that have begun
        self._unsent_ids: dict[int, list[int]] = {}  # by choice
        self._custom_tools, self._as_function_call = body.custom_tools, bool(body.functions)

    def event(self, delta: Delta) -> str:
        written = ""
        # The official client's helper needs the choices to begin in order, each with a bare role.
        for index in range(len(self._blocks), delta.index + 1):
            role = {"role": "assistant", "content": "", "refusal": None}
            opening = self._choice(Delta(index, delta.usage), {"delta": role})
            written += self._send(opening | {"logprobs": None})
            self._blocks.append(Blocks())
        self._unsent_ids.setdefault(delta.index, []).extend(delta.tokens)
        # As from OpenAI, the finish reason comes in a chunk with nothing else.
        if (growth := self._growth(delta)) or delta.logprobs:
            written += self._send(self._chunk_choice(delta, growth) | {"finish_reason": None})
        if delta.finish_reason:
            written += self._send(self._chunk_choice(delta, {}) | {"logprobs": None})
        return written

    def _growth(self, delta: Delta) -> Json:
        """What the delta adds to its choice's message."""
        blocks = self._blocks[delta.index]
        growth: Json = {}
        calls: dict[int, Json] = {}
        for change, block, text in blocks.add(delta):
            if block.kind != "call":
                if change == "grow":
                    key = "content" if block.kind == "text" else "reasoning_content"
                    growth[key] = growth.get(key, "") + text
                continue
            index = sum(earlier.kind == "call" for earlier in blocks.all[: block.index])
            if block.name in self._custom_tools:
                if change == "close":  # its input is a JSON string until then
                    calls[index] = {"index": index} | self._call(block)
            elif change != "close":
                call = self._call(block) if change == "open" else {"function": {}}
                calls.setdefault(index, {"index": index} | call)["function"]["arguments"] = text
        return growth | self._calls(list(calls.values()))

    def _chunk_choice(self, delta: Delta, growth: Json) -> Json:
        ids = self._token_ids(self._unsent_ids.pop(delta.index, []))
        return self._choice(delta, {"delta": growth} | ids)

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text(), "refusal": None}
        if reasoning := delta.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [self._call(block) for block in Blocks.of(delta) if block.kind == "call"]:
            message |= {"content": message["content"] or None} | self._calls(calls)
        return {"message": message} | self._token_ids(delta.tokens)

    def _logprobs(self, scores: list[TokenLogprob]) -> Json:
        return {"content": chat_logprobs(scores), "refusal": None}

    def _choice(self, delta: Delta, content: Json) -> Json:
        choice = super()._choice(delta, content)
        if self._as_function_call and delta.finish_reason == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        envelope = super()._envelope(kind, choices)
        if self._with_ids and not self._blocks:  # the whole answer, or a stream's first chunk
            envelope["prompt_token_ids"] = self._generation.prompt_ids[0]
        return envelope

    def _call(self, block: Block) -> Json:
        if block.name in self._custom_tools:
            custom = {"name": block.name, "input": read_arguments(block.text).get(CUSTOM_INPUT, "")}
            return {"id": f"call_{block.id}", "type": "custom", "custom": custom}
        function = {"name": block.name, "arguments": block.text}
        return {"id": f"call_{block.id}", "type": "function", "function": function}

    def _calls(self, calls: list[Json]) -> Json:
        if calls and self._as_function_call:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls} if calls else {}


def _printable(token: bytes) -> str:
    """OpenAI's spelling of a token that is part of a character."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
