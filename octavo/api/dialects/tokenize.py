"""/tokenize and /detokenize, in vLLM's shapes."""

from typing import Annotated, ClassVar

from pydantic import Field

from octavo.api.body import Schema, refusal
from octavo.api.dialects.fields import Messages, TokenIds
from octavo.api.dialects.openai_request import Message, Talk
from octavo.text.prompts import EncodeJob


class TokenizeBody(Talk):
    unsupported: ClassVar = {"chat_template": ()}

    model: str | None = None
    prompt: str | None = None
    messages: Messages[Message] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def job(self) -> EncodeJob:
        prompt = self.conversation(self.messages) if self.messages else self.prompt
        if prompt is None or (self.messages and self.prompt is not None):
            raise refusal("prompt", "give either it or messages")
        return EncodeJob(
            prompt,
            add_special_tokens=self.add_special_tokens,
            answered=False,
            pieces=self.return_token_strs,
        )


class DetokenizeBody(Schema):
    model: str | None = None
    tokens: Annotated[TokenIds, Field(max_length=1 << 20)]
