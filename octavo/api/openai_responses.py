"""The internal stream, translated into OpenAI's answers and errors."""

import json
import time
from collections.abc import AsyncIterator
from typing import Any

from octavo.api.generation import Delta, Generation, Usage
from octavo.api.openai_requests import Body, ChatBody
from octavo.errors import RequestError

Json = dict[str, Any]


def error_body(error: RequestError) -> Json:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {
        "error": {
            "message": error.message,
            "type": "rate_limit_error" if error.status == 429 else kind,
            "param": error.param,
            "code": error.code,
        },
        "detail": error.message,
    }


async def answer(body: Body, model: str, generation: Generation) -> Json:
    head = _head(body, model, generation)
    text, usage, reason = await generation.whole()
    if isinstance(body, ChatBody):
        choice = _choice({"message": {"role": "assistant", "content": text}}, reason)
    else:
        choice = _choice({"text": text}, reason)
    return head | {"choices": [choice], "usage": _usage(usage)}


async def events(body: Body, model: str, generation: Generation) -> AsyncIterator[str]:
    """Each item is one write. Every write costs a Ray message, so none holds only a role."""
    head, options = _head(body, model, generation), body.stream_options

    def chunk(content: Json, delta: Delta) -> str:
        event = head | {"choices": [_choice(content, delta.finish_reason)]}
        if options.include_usage or options.continuous_usage_stats:
            event["usage"] = _usage(delta.usage) if options.continuous_usage_stats else None
        return _event(event)

    role = {"role": "assistant"}
    try:
        async for delta in generation:
            if not isinstance(body, ChatBody):
                write = chunk({"text": delta.text}, delta)
            else:
                # As from OpenAI, a chat's finish reason comes in a chunk with no text.
                write = ""
                if delta.text or role:
                    content = {"delta": role | {"content": delta.text}}
                    write, role = chunk(content, delta._replace(finish_reason=None)), {}
                if delta.finish_reason:
                    write += chunk({"delta": {}}, delta)
            if delta.finish_reason:
                if options.include_usage:
                    write += _event(head | {"choices": [], "usage": _usage(delta.usage)})
                write += "data: [DONE]\n\n"
            yield write
    except RequestError as error:
        yield _event(error_body(error))


def _head(body: Body, model: str, generation: Generation) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(body, ChatBody):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if body.stream else "chat.completion"
    created = int(time.time())
    return {"id": f"{prefix}-{generation.id}", "object": kind, "created": created, "model": model}


def _choice(content: Json, reason: str | None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": reason}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def _event(payload: Json) -> str:
    # ASCII only: some clients split lines at U+2028 and its kin.
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"
