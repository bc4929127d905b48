"""octavo's own small protocol: /chat, /chat/stream, and /generate with a `prompt`."""

import re
import time
from typing import ClassVar

from octavo.api.protocols.common.field_types import NOT_BOOL, Messages, Positive
from octavo.api.protocols.common.generation import GenerationBody, SamplingFields
from octavo.api.protocols.common.images import Images
from octavo.api.protocols.common.writer import Writer, sse_data
from octavo.api.protocols.openai.messages import Message, to_template_messages
from octavo.config.sampling_fields import with_sampling_fields
from octavo.errors import RequestError
from octavo.frontend.types import Delta, GenerationRequest
from octavo.tokenizer.types import Conversation, Json


@with_sampling_fields(NOT_BOOL, temperature=1.0)
class PlainChatBody(GenerationBody, SamplingFields):
    """The body of /chat. The answer is raw text, with no reasoning or tool calls parsed out."""

    ignored = frozenset({"model", "stream"})  # the route decides whether it streams

    messages: Messages[Message]
    max_new_tokens: Positive = 512

    def translate(self) -> list[GenerationRequest]:
        images, continued = Images(), self.messages[-1].is_prefix
        messages = to_template_messages(self.messages, images)
        conversation = Conversation(
            messages, ending="continued" if continued else "new turn", images=images
        )
        return [self.request(conversation, self.max_new_tokens, parsed=False)]


class StreamedChatBody(PlainChatBody):
    """The body of /chat/stream."""

    streamed: ClassVar[bool] = True


class PlainChatWriter(Writer[PlainChatBody]):
    """Writes the response of /chat, or the events of /chat/stream, which hold text and not JSON."""

    _after_cr = False  # whether the text so far ends with a carriage return

    def response(self, choices: list[Delta]) -> Json:
        usage, seconds = self.generation.usage, time.time() - self.generation.started
        return {
            "id": self.body.request_id or self.generation.id,
            "content": choices[0].text(),
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "latency_ms": round(1e3 * seconds, 1),
            "tokens_per_second": round(usage.completion_tokens / seconds, 1),
        }

    def stream_delta(self, delta: Delta) -> str:
        # An event cannot hold a CR. CR, LF and CRLF are each one line break, even across deltas.
        new = delta.text().removeprefix("\n" if self._after_cr else "")
        if delta.text():
            self._after_cr = new.endswith("\r")
        # The model's own "[DONE]" is split over two events, so that it cannot end the stream.
        texts = filter(None, re.split(r"(?<=\[DO)(?=NE\])", new))
        lines = (re.sub(r"\r\n?|\n", "\ndata: ", text) for text in texts)
        return "".join(f"data: {each}\n\n" for each in lines)

    def stream_error(self, error: RequestError) -> str:
        return f"event: error\n{super().stream_error(error)}"


@with_sampling_fields(NOT_BOOL, temperature=1.0, top_p=1.0, top_k=-1)
class PromptBody(GenerationBody, SamplingFields):
    """The body of /generate with a `prompt`. It streams unless `stream` is false."""

    ignored = frozenset({"model"})

    prompt: str
    max_tokens: Positive = 64
    stream: bool = True

    def translate(self) -> list[GenerationRequest]:
        return [self.request(self.prompt, self.max_tokens)]


class PromptWriter(Writer[PromptBody]):
    """Writes the response of /generate with a `prompt`. Each event has only the new text."""

    def response(self, choices: list[Delta]) -> Json:
        (choice,) = choices
        answer = {"text": choice.text(), "finish_reason": choice.finish_reason}
        return {"request_id": self.body.request_id or self.generation.id} | answer

    def stream_delta(self, delta: Delta) -> str:
        return sse_data(self.response([delta]) | {"finished": delta.finish_reason is not None})
