"""OpenAI's chat and text completions, with vLLM's further fields."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, ValidationInfo, field_validator

from octavo.api.body import Schema, Unsupported, agreed, not_supported
from octavo.api.protocols.common import fields
from octavo.api.protocols.common.field_types import (
    Alternatives,
    Amount,
    Messages,
    Prompts,
    Siblings,
)
from octavo.api.protocols.common.fields import Asking, Sampling
from octavo.api.protocols.common.thinking import ThinkingFields
from octavo.api.protocols.openai import messages as openai_messages
from octavo.api.protocols.openai.messages import Message
from octavo.api.protocols.openai.tools import ToolFields
from octavo.errors import invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Conversation, Prompt

_DEFAULT_COMPLETION_TOKENS = 16


class StreamOptions(Schema):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


def _switch(value: object) -> object:
    return (0 if value else None) if isinstance(value, bool) else value


class Completion(Asking, Sampling):
    # What chat and text completions have in common.
    model: str | None = None
    n: Siblings = 1
    best_of: Siblings = 1
    echo: bool = False
    max_tokens: Amount | None = None
    logprobs: Annotated[Alternatives | None, BeforeValidator(_switch, bool | Alternatives)] = None
    top_logprobs: Alternatives = 0
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _requests(self, prompts: list[Prompt], default: int | None) -> list[GenerationRequest]:
        if self.best_of > self.n:
            raise not_supported("best_of", (self.n,))
        counts = {"logprobs": self.logprobs or None, "top_logprobs": self.top_logprobs or None}
        options = {
            "n": self.n,
            "max_tokens": self.max_tokens,
            "default_max_tokens": default,
            "top_logprobs": agreed(counts) or self.logprobs,
            "echo": self.echo,
        }
        return fields.within_limit([self.request(prompt, **options) for prompt in prompts])


class CompletionBody(Completion):
    prompt: Prompts

    def translate(self) -> list[GenerationRequest]:
        return self._requests([*self.prompt], max(_DEFAULT_COMPLETION_TOKENS, self.min_tokens or 0))


class Talk(ThinkingFields, ToolFields):
    # What decides a conversation's prompt.
    unsupported: ClassVar[Unsupported] = {
        "chat_template": (),
        "documents": ([],),
        "system": ("",),
        "instructions": ("",),
    }

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self, messages: list[Message]) -> Conversation:
        continued = self.continue_final_message or messages[-1].is_prefix
        if continued and self.add_generation_prompt:
            raise invalid_field(
                "continue_final_message", "add_generation_prompt must then be false"
            )
        closed = self.add_generation_prompt is False
        return Conversation(
            openai_messages.translate(messages),
            self.offered_tools(),
            "continued" if continued else "closed" if closed else "new turn",
            self.template_variables(),
        )


class ChatBody(Completion, Talk):
    messages: Messages[Message]

    @field_validator("max_tokens")
    @classmethod
    def _asks_for_something(cls, limit: int | None, earlier: ValidationInfo) -> int | None:
        if limit == 0 and not earlier.data.get("echo"):
            raise ValueError("0 asks for nothing, unless echo is set")
        return limit

    def translate(self) -> list[GenerationRequest]:
        return self._requests([self.conversation(self.messages)], None)
