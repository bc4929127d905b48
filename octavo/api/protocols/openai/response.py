"""Writes the responses and streams of /v1/chat/completions and /v1/completions."""

from octavo.api.protocols.common.tools import CUSTOM_INPUT, read_arguments
from octavo.api.protocols.common.writer import Block, Blocks, Writer, sse_data
from octavo.api.protocols.openai.request import ChatBody, CompletionFields
from octavo.frontend.types import Alternative, Delta, Generation, TokenLogprob, Usage
from octavo.tokenizer.types import Json


def chat_logprobs(logprobs: list[TokenLogprob], as_ids: bool = False) -> list[Json]:
    """Returns logprobs in chat's form, without a prompt's first token or one that `ends`."""

    def entry(each: TokenLogprob | Alternative) -> Json:
        return {"token": _name(each, as_ids), "logprob": each.logprob, "bytes": list(each.token)}

    return [
        entry(each) | {"top_logprobs": list(map(entry, each.top_logprobs))}
        for each in logprobs
        if each.logprob is not None and not each.ends
    ]


class CompletionWriter(Writer[CompletionFields]):
    """Writes a text completion. `ChatWriter` shares its envelope and overrides the rest."""

    _id_prefix, _object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionFields, generation: Generation) -> None:
        super().__init__(body, generation)
        self._with_logprobs = generation.requests[0].top_logprobs is not None
        self._begun: set[int] = set()  # the choices that have been given their prompt's ids

    def response(self, choices: list[Delta]) -> Json:
        entries = [self._choice(choice, self._content(choice)) for choice in choices]
        return self._envelope(self._object, entries) | {"usage": _usage(self.generation.usage)}

    def stream_delta(self, delta: Delta) -> str:
        return self._chunk(self._choice(delta, self._content(delta)))

    def stream_end(self) -> str:
        if not self.body.stream_options.include_usage:
            return super().stream_end()
        usage = {"usage": _usage(self.generation.usage)}
        return sse_data(self._envelope(self._chunk_object, []) | usage) + super().stream_end()

    def _content(self, delta: Delta) -> Json:
        """Returns the fields of a choice that hold what was generated."""
        content: Json = {"text": delta.text()} | self._token_ids(delta.tokens)
        content |= _prompt_logprobs(delta)
        if self.body.return_token_ids and delta.index not in self._begun:
            self._begun.add(delta.index)
            content["prompt_token_ids"] = self.generation.prompt_ids[delta.index // self.body.n]
        return content

    def _token_ids(self, tokens: list[int]) -> Json:
        return {"token_ids": tokens} if self.body.return_token_ids else {}

    def _logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        # An end-of-text token gets an entry too, because evaluation harnesses generate one token
        # and then drop the last entry.
        as_ids = self.body.return_tokens_as_token_ids
        return {
            "tokens": [_name(each, as_ids) for each in logprobs],
            "token_logprobs": [each.logprob for each in logprobs],
            "top_logprobs": [
                None
                if each.logprob is None
                else {_name(other, as_ids): other.logprob for other in each.top_logprobs}
                | {_name(each, as_ids): each.logprob}
                for each in logprobs
            ],
            "text_offset": [each.offset for each in logprobs],
        }

    def _choice(self, delta: Delta, content: Json) -> Json:
        return {
            "index": delta.index,
            **content,
            "logprobs": self._logprobs(delta.logprobs) if self._with_logprobs else None,
            "finish_reason": delta.finish_reason,
        }

    def _chunk(self, choice: Json, **more: object) -> str:
        """Returns the event for one choice, with the usage if `stream_options` asks for it."""
        chunk, options = self._envelope(self._chunk_object, [choice]), self.body.stream_options
        if options.continuous_usage_stats:
            chunk["usage"] = _usage(self.generation.usage)
        elif options.include_usage:
            chunk["usage"] = None
        return sse_data(chunk | more)

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        """Returns the top-level object of a response or a chunk."""
        generation = self.generation
        return {
            "id": generation.requests[0].label or f"{self._id_prefix}-{generation.id}",
            "object": kind,
            "created": int(generation.started),
            "model": generation.model,
            **({"system_fingerprint": generation.fingerprint} if generation.fingerprint else {}),
            "choices": choices,
        }


class ChatWriter(CompletionWriter):
    """Writes a chat completion, with its reasoning and its tool calls."""

    _id_prefix, _object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._blocks: list[Blocks] = []  # of the choices that have begun
        self._unsent_ids: dict[int, list[int]] = {}  # by choice
        self._custom_tools = {tool.custom.name for tool in body.tools if tool.custom}
        self._as_function_call = bool(body.functions)

    def response(self, choices: list[Delta]) -> Json:
        return super().response(choices) | _prompt_logprobs(choices[0])

    def stream_delta(self, delta: Delta) -> str:
        written = ""
        # The official client's helper needs the choices to begin in order, each with only a role.
        for index in range(len(self._blocks), delta.index + 1):
            role = {"role": "assistant", "content": "", "refusal": None}
            opening = self._choice(Delta(index, delta.usage), {"delta": role})
            scores = {} if self._blocks else _prompt_logprobs(delta)
            written += self._chunk(opening | {"logprobs": None}, **scores)
            self._blocks.append(Blocks())
        self._unsent_ids.setdefault(delta.index, []).extend(delta.tokens)
        # As from OpenAI, the finish reason comes in a chunk with nothing else.
        if (added := self._message_delta(delta)) or delta.logprobs:
            written += self._chunk(self._chunk_choice(delta, added) | {"finish_reason": None})
        if delta.finish_reason:
            written += self._chunk(self._chunk_choice(delta, {}) | {"logprobs": None})
        return written

    def _message_delta(self, delta: Delta) -> Json:
        """Returns what the delta adds to its choice's message."""
        blocks = self._blocks[delta.index]
        added: Json = {}
        calls: dict[int, Json] = {}
        for change, block, text in blocks.add(delta):
            if block.kind != "call":
                if change == "grow":
                    key = "content" if block.kind == "text" else "reasoning_content"
                    added[key] = added.get(key, "") + text
                continue
            index = sum(earlier.kind == "call" for earlier in blocks.all[: block.index])
            if block.name in self._custom_tools:
                if change == "close":  # its input is a JSON string until then
                    calls[index] = {"index": index} | self._call(block)
            elif change != "close":
                call = self._call(block) if change == "open" else {"function": {}}
                calls.setdefault(index, {"index": index} | call)["function"]["arguments"] = text
        return added | self._calls(list(calls.values()))

    def _chunk_choice(self, delta: Delta, added: Json) -> Json:
        """Returns a chunk's choice, with the token ids that no earlier chunk has carried."""
        ids = self._token_ids(self._unsent_ids.pop(delta.index, []))
        return self._choice(delta, {"delta": added} | ids)

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text(), "refusal": None}
        if reasoning := delta.text("reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [self._call(block) for block in Blocks.of(delta) if block.kind == "call"]:
            message |= {"content": message["content"] or None} | self._calls(calls)
        return {"message": message} | self._token_ids(delta.tokens)

    def _logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        content = chat_logprobs(logprobs, self.body.return_tokens_as_token_ids)
        return {"content": content, "refusal": None}

    def _choice(self, delta: Delta, content: Json) -> Json:
        choice = super()._choice(delta, content)
        if self._as_function_call and delta.finish_reason == "tool_calls":
            choice["finish_reason"] = "function_call"
        return choice

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        envelope = super()._envelope(kind, choices)
        # No choice has begun in a whole response, or in a stream's first chunk.
        if self.body.return_token_ids and not self._blocks:
            envelope["prompt_token_ids"] = self.generation.prompt_ids[0]
        return envelope

    def _call(self, block: Block) -> Json:
        kind, given = "function", {"arguments": block.text}
        if block.name in self._custom_tools:
            kind, given = "custom", {"input": read_arguments(block.text).get(CUSTOM_INPUT, "")}
        return {"id": f"call_{block.id}", "type": kind, kind: {"name": block.name} | given}

    def _calls(self, calls: list[Json]) -> Json:
        """Returns a message's field for these calls, in the form that the request used."""
        if calls and self._as_function_call:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls} if calls else {}


def _prompt_logprobs(delta: Delta) -> Json:
    """Returns vLLM's field: for each prompt token but the first, it and the likeliest, by id."""
    entries = [
        {
            str(id): {"logprob": logprob, "rank": rank, "decoded_token": _printable(token)}
            for (id, token, logprob), rank in position.ranked()
        }
        for position in delta.prompt_logprobs[1:]
    ]
    return {"prompt_logprobs": [None, *entries]} if delta.prompt_logprobs else {}


def _name(token: TokenLogprob | Alternative, as_id: bool) -> str:
    return f"token_id:{token.id}" if as_id else _printable(token.token)


def _printable(token: bytes) -> str:
    """Returns a token as text, in OpenAI's `bytes:` form if it is only part of a character."""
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
