"""Translates the requests of /v1/chat/completions and /v1/completions, with vLLM's extra fields.

`ChatBody` is what vLLM calls ChatCompletionRequest, and `CompletionBody` its CompletionRequest.
"""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator, ValidationInfo, field_validator

from octavo.api.body import Schema, Unsupported, agreed, not_supported
from octavo.api.protocols.common import field_types
from octavo.api.protocols.common.generation import GenerationBody, SamplingFields, check_totals
from octavo.api.protocols.common.images import Images
from octavo.api.protocols.common.thinking import ThinkingFields
from octavo.api.protocols.common.vendor_fields import UNSUPPORTED
from octavo.api.protocols.openai.messages import Message, to_template_messages
from octavo.api.protocols.openai.tools import ToolFields
from octavo.errors import invalid_field
from octavo.frontend.types import GenerationRequest
from octavo.tokenizer.types import Conversation, Json, Prompt

_DEFAULT_COMPLETION_TOKENS = 16


class StreamOptions(Schema):
    """Says which chunks of a stream report the usage."""

    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


def _bool_as_count(value: object) -> object:
    """Reads chat's `logprobs: true` as a text completion's `logprobs: 0`, and false as unset."""
    if isinstance(value, bool):
        return 0 if value else None
    return value


_Count = field_types.TopLogprobs
_Logprobs = Annotated[_Count | None, BeforeValidator(_bool_as_count, bool | _Count)]


class CompletionFields(GenerationBody, SamplingFields):
    """The fields that chat and text completions have in common."""

    model: str | None = None
    n: field_types.ChoiceCount = 1
    best_of: field_types.ChoiceCount = 1
    echo: bool = False
    prompt_logprobs: field_types.TopLogprobs | None = None
    max_tokens: field_types.NonNegative | None = None
    logprobs: _Logprobs = None
    top_logprobs: field_types.TopLogprobs = 0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _requests(self, prompts: list[Prompt], default: int | None) -> list[GenerationRequest]:
        """Returns a request for each prompt. `default` is the token limit if none other is set."""
        if self.best_of > self.n:
            raise not_supported("best_of", (self.n,))
        counts = {"logprobs": self.logprobs or None, "top_logprobs": self.top_logprobs or None}
        options: Json = {
            "n": self.n,
            "default_max_tokens": default,
            "top_logprobs": agreed(counts) or self.logprobs,
            "echo": self.echo,
            "prompt_logprobs": self.prompt_logprobs,
            "logprobs_for_ids": self.return_token_ids or self.return_tokens_as_token_ids,
        }
        return check_totals([self.request(each, self.max_tokens, **options) for each in prompts])


class CompletionBody(CompletionFields):
    """The body of /v1/completions."""

    prompt: field_types.Prompts

    def translate(self) -> list[GenerationRequest]:
        return self._requests([*self.prompt], max(_DEFAULT_COMPLETION_TOKENS, self.min_tokens or 0))


class ConversationFields(ThinkingFields, ToolFields):
    """The fields that, with the messages, decide a chat's prompt. /tokenize takes them too."""

    unsupported: ClassVar[Unsupported] = {
        name: UNSUPPORTED[name] for name in ("chat_template", "documents", "system", "instructions")
    }

    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def conversation(self, messages: list[Message]) -> Conversation:
        """Returns the input of the chat template."""
        continued = self.continue_final_message or messages[-1].is_prefix
        if continued and self.add_generation_prompt:
            reason = "add_generation_prompt must then be false"
            raise invalid_field("continue_final_message", reason)
        closed, images = self.add_generation_prompt is False, Images()
        return Conversation(
            to_template_messages(messages, images),
            self.resolve_tools(),
            "continued" if continued else "closed" if closed else "new turn",
            self.template_variables(),
            images,
        )


class ChatBody(CompletionFields, ConversationFields):
    """The body of /v1/chat/completions."""

    messages: field_types.Messages[Message]

    @field_validator("max_tokens")
    @classmethod
    def _refuse_zero(cls, limit: int | None, earlier: ValidationInfo) -> int | None:
        if limit == 0 and not (
            earlier.data.get("echo") or earlier.data.get("prompt_logprobs") is not None
        ):
            raise ValueError("0 asks for nothing, unless echo or prompt_logprobs is set")
        return limit

    def translate(self) -> list[GenerationRequest]:
        return self._requests([self.conversation(self.messages)], None)
