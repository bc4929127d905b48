"""The fields that turn a model's reasoning on or off, bound it, or set template variables."""

from typing import ClassVar

from pydantic import AliasChoices, AliasGenerator, ConfigDict, Field

from octavo.api.body import Schema, agreed
from octavo.api.protocols.common.field_types import Budget, Object
from octavo.api.protocols.common.output_format import OutputConfig
from octavo.api.protocols.common.vendor_fields import spellings
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json

_SWITCHES = "enable_thinking", "thinking"  # Qwen's templates read the first, DeepSeek's the second


class ThinkingObject(Schema):
    # `thinking`, as Anthropic and DeepSeek send it.
    ignored = frozenset({"display", "block_binding"})

    type: str | None = None  # any but "disabled" turns it on
    effort: str | None = None
    budget_tokens: Budget | None = None


class ReasoningObject(Schema):
    # `reasoning`, as OpenAI's Responses and OpenRouter send it.
    ignored = frozenset({"summary", "generate_summary", "context", "mode"})
    unsupported: ClassVar = {"exclude": (False,)}

    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))
    effort: str | None = Field(
        default=None, validation_alias=AliasChoices("effort", "reasoning_effort")
    )
    max_tokens: Budget | None = None


class ThinkingFields(Schema):
    # Every field of this class and of its subclasses is also read under its synonyms.
    model_config = ConfigDict(alias_generator=AliasGenerator(validation_alias=spellings))

    chat_template_kwargs: Object = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: Budget | None = None
    output_config: OutputConfig = OutputConfig()
    # Under other names, so that a route can declare its own `thinking` or `reasoning` beside them.
    thinking_object: ThinkingObject = Field(default=ThinkingObject(), alias="thinking")
    reasoning_object: ReasoningObject = Field(default=ReasoningObject(), alias="reasoning")

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Spells out a `thinking` or `reasoning` that is only true or false."""
        if isinstance(on := body.get("thinking"), bool):
            body["thinking"] = {"type": "enabled" if on else "disabled"}
        if isinstance(on := body.get("reasoning"), bool):
            body["reasoning"] = {"enabled": on}
        return body

    def template_defaults(self) -> tuple[bool | None, str | None]:
        """Whether to think, and with what effort, where no other field says. None sets nothing."""
        return None, self.output_config.effort

    def template_variables(self) -> Json:
        """The variables for the chat template. `chat_template_kwargs` has the last word."""
        effort, on = self._effort(), self._switch()
        default_on, default_effort = self.template_defaults()
        if on is None:
            budget = self.thinking_object.budget_tokens or self.reasoning_object.max_tokens
            on = True if effort or budget else default_on
        effort = effort or default_effort or None
        for name in reversed(_SWITCHES):  # so that the two never contradict each other
            on = None if on is None else self.chat_template_kwargs.get(name, on)
        variables = {"reasoning_effort": effort} | dict.fromkeys(_SWITCHES, on)
        return {k: v for k, v in variables.items() if v is not None} | self.chat_template_kwargs

    def requested_budget(self) -> int | None:
        budget = agreed(
            {
                "thinking_token_budget": self.thinking_token_budget,
                "thinking.budget_tokens": self.thinking_object.budget_tokens,
                "reasoning.max_tokens": self.reasoning_object.max_tokens,
            }
        )
        return None if budget == -1 else budget

    def refuse_template_fields(self) -> None:
        """Refuses what only a chat template could obey, for a prompt that goes through none."""
        thinking, reasoning = self.thinking_object, self.reasoning_object
        asked = {
            "chat_template_kwargs": self.chat_template_kwargs or None,
            "enable_thinking": self.enable_thinking,
            "reasoning_effort": self.reasoning_effort,
            "output_config.effort": self.output_config.effort,
            "thinking": thinking.effort or thinking.type,
            "reasoning": reasoning.effort or reasoning.enabled,
        }
        for field, value in asked.items():
            if value is not None:
                raise invalid_field(field, "it needs messages, since a prompt has no chat template")

    def _effort(self) -> str | None:
        return agreed(
            {
                "reasoning_effort": self.reasoning_effort or None,
                "reasoning.effort": self.reasoning_object.effort or None,
                "thinking.effort": self.thinking_object.effort or None,
            }
        )

    def _switch(self) -> bool | None:
        """Whether the request turns thinking on or off in so many words."""
        kind = self.thinking_object.type
        if self.enable_thinking is not None:
            variable = self.chat_template_kwargs.get("enable_thinking")
            agreed({"chat_template_kwargs": variable, "enable_thinking": self.enable_thinking})
        return agreed(
            {
                "enable_thinking": self.enable_thinking,
                "thinking.type": None if kind is None else kind != "disabled",
                "reasoning.enabled": self.reasoning_object.enabled,
                "reasoning_effort": False if self._effort() == "none" else None,
            }
        )
