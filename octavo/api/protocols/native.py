"""The small routes: /chat, /chat/stream, and /generate with a `prompt`."""

import re
import time

from octavo.api.errors import openai_error
from octavo.api.protocols.common.events import DONE, data
from octavo.api.protocols.common.field_types import NOT_BOOL, Count, Messages
from octavo.api.protocols.common.fields import Asking, Sampling
from octavo.api.protocols.openai import messages as openai_messages
from octavo.api.protocols.openai.messages import Message
from octavo.config.sampling_fields import with_sampling_fields
from octavo.errors import RequestError
from octavo.frontend.types import Delta, Generation, GenerationRequest
from octavo.tokenizer.types import Conversation, Json


@with_sampling_fields(NOT_BOOL, temperature=1.0)
class PlainChatBody(Asking, Sampling):
    ignored = frozenset({"model", "stream"})  # the route decides whether it streams

    messages: Messages[Message]
    max_new_tokens: Count = 512

    def translate(self) -> list[GenerationRequest]:
        messages, continued = openai_messages.translate(self.messages), self.messages[-1].is_prefix
        conversation = Conversation(messages, ending="continued" if continued else "new turn")
        return [self.request(conversation, max_tokens=self.max_new_tokens, parsed=False)]


class StreamedChatBody(PlainChatBody):
    @property
    def streamed(self) -> bool:
        return True


class PlainChatWriter:
    def __init__(self, body: PlainChatBody, generation: Generation) -> None:
        self._id, self._generation = body.request_id or generation.id, generation
        self._after_cr = False

    def whole(self, choices: list[Delta]) -> Json:
        usage, seconds = self._generation.usage, time.time() - self._generation.started
        return {
            "id": self._id,
            "content": choices[0].text(),
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "latency_ms": round(1e3 * seconds, 1),
            "tokens_per_second": round(usage.completion_tokens / seconds, 1),
        }

    def event(self, delta: Delta) -> str:
        # An event cannot hold a CR. CR, LF and CRLF are each one line break, even across deltas.
        new = delta.text().removeprefix("\n" if self._after_cr else "")
        if delta.text():
            self._after_cr = new.endswith("\r")
        # In two events, the model's own "[DONE]" cannot pass for the stream's end.
        texts = filter(None, re.split(r"(?<=\[DO)(?=NE\])", new))
        lines = (re.sub(r"\r\n?|\n", "\ndata: ", text) for text in texts)
        return "".join(f"data: {each}\n\n" for each in lines)

    def end(self) -> str:
        return DONE

    def error(self, error: RequestError) -> str:
        return f"event: error\n{data(openai_error(error))}"


@with_sampling_fields(NOT_BOOL, temperature=1.0, top_p=1.0, top_k=-1)
class PromptBody(Asking, Sampling):
    ignored = frozenset({"model"})

    prompt: str
    max_tokens: Count = 64
    stream: bool = True

    def translate(self) -> list[GenerationRequest]:
        return [self.request(self.prompt, max_tokens=self.max_tokens)]


class PromptWriter:
    def __init__(self, body: PromptBody, generation: Generation) -> None:
        self._id = body.request_id or generation.id

    def whole(self, choices: list[Delta]) -> Json:
        (choice,) = choices
        return {
            "request_id": self._id,
            "text": choice.text(),
            "finish_reason": choice.finish_reason,
        }

    def event(self, delta: Delta) -> str:
        return data(self.whole([delta]) | {"finished": delta.finish_reason is not None})

    def end(self) -> str:
        return DONE

    def error(self, error: RequestError) -> str:
        return data(openai_error(error))
