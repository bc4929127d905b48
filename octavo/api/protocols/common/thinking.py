"""The fields that turn a model's reasoning on or off, limit it, or set chat template variables."""

from typing import ClassVar

from pydantic import AliasChoices, AliasGenerator, ConfigDict, Field

from octavo.api.body import Schema, agreed, without_nulls
from octavo.api.protocols.common.field_types import JsonObject, TokenBudget
from octavo.api.protocols.common.structured_output import OutputConfig
from octavo.api.protocols.common.vendor_fields import spellings
from octavo.errors import invalid_field
from octavo.tokenizer.types import Json

_SWITCHES = "enable_thinking", "thinking"  # Qwen's templates read the first, DeepSeek's the second


class ThinkingObject(Schema):
    """The `thinking` field, as Anthropic and DeepSeek send it."""

    ignored = frozenset({"display", "block_binding"})

    type: str | None = None  # any but "disabled" turns it on
    effort: str | None = None
    budget_tokens: TokenBudget | None = None


class ReasoningObject(Schema):
    """The `reasoning` field, as OpenAI's Responses API and OpenRouter send it."""

    ignored = frozenset({"summary", "generate_summary", "context", "mode"})
    unsupported: ClassVar = {"exclude": (False,)}

    enabled: bool | None = Field(default=None, validation_alias=AliasChoices("enabled", "enable"))
    effort: str | None = Field(
        default=None, validation_alias=AliasChoices("effort", "reasoning_effort")
    )
    max_tokens: TokenBudget | None = None


class ThinkingFields(Schema):
    """The reasoning fields of every API, which all come down to variables and a token budget.

    Every field of this class and of its subclasses is also read under its synonyms.
    """

    model_config = ConfigDict(alias_generator=AliasGenerator(validation_alias=spellings))

    chat_template_kwargs: JsonObject = {}
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_token_budget: TokenBudget | None = None
    output_config: OutputConfig = OutputConfig()
    # Under other names, so that a route can declare its own `thinking` or `reasoning` beside them.
    thinking_object: ThinkingObject = Field(default=ThinkingObject(), alias="thinking")
    reasoning_object: ReasoningObject = Field(default=ReasoningObject(), alias="reasoning")

    @classmethod
    def normalized(cls, body: Json) -> Json:
        """Rewrites a `thinking` or `reasoning` that is only true or false as an object."""
        if isinstance(on := body.get("thinking"), bool):
            body["thinking"] = {"type": "enabled" if on else "disabled"}
        if isinstance(on := body.get("reasoning"), bool):
            body["reasoning"] = {"enabled": on}
        return body

    def template_defaults(self) -> tuple[bool | None, str | None]:
        """Returns whether to think, and the effort, where no field says. None sets nothing."""
        return None, self.output_config.effort

    def template_variables(self) -> Json:
        """Returns the variables for the chat template. `chat_template_kwargs` overrides them."""
        effort, on = self._effort(), self._switch()
        default_on, default_effort = self.template_defaults()
        if on is None:
            budget = self.thinking_object.budget_tokens or self.reasoning_object.max_tokens
            on = True if effort or budget else default_on
        effort = effort or default_effort or None
        # A switch in `chat_template_kwargs` sets the other too, so that the two never contradict.
        for name in reversed(_SWITCHES):
            on = None if on is None else self.chat_template_kwargs.get(name, on)
        variables = {"reasoning_effort": effort} | dict.fromkeys(_SWITCHES, on)
        return without_nulls(variables) | self.chat_template_kwargs

    def requested_budget(self) -> int | None:
        """Returns how many tokens the reasoning may have, or None for no limit."""
        budgets = {
            "thinking_token_budget": self.thinking_token_budget,
            "thinking.budget_tokens": self.thinking_object.budget_tokens,
            "reasoning.max_tokens": self.reasoning_object.max_tokens,
        }
        budget = agreed(budgets)
        return None if budget == -1 else budget

    def refuse_template_fields(self) -> None:
        """Refuses the fields that only a chat template could obey. Call it for a plain prompt."""
        thinking, reasoning = self.thinking_object, self.reasoning_object
        asked = {
            "chat_template_kwargs": self.chat_template_kwargs or None,
            "enable_thinking": self.enable_thinking,
            "reasoning_effort": self.reasoning_effort,
            "output_config.effort": self.output_config.effort,
            "thinking": thinking.effort or thinking.type,
            "reasoning": reasoning.effort or reasoning.enabled,
        }
        if given := list(without_nulls(asked)):
            raise invalid_field(given[0], "it needs messages, since a prompt has no chat template")

    def _effort(self) -> str | None:
        efforts = {
            "reasoning_effort": self.reasoning_effort or None,
            "reasoning.effort": self.reasoning_object.effort or None,
            "thinking.effort": self.thinking_object.effort or None,
        }
        return agreed(efforts)

    def _switch(self) -> bool | None:
        """Returns whether the request explicitly turns thinking on or off, or else None."""
        kind = self.thinking_object.type
        if self.enable_thinking is not None:
            variable = self.chat_template_kwargs.get("enable_thinking")
            agreed({"chat_template_kwargs": variable, "enable_thinking": self.enable_thinking})
        switches = {
            "enable_thinking": self.enable_thinking,
            "thinking.type": None if kind is None else kind != "disabled",
            "reasoning.enabled": self.reasoning_object.enabled,
            "reasoning_effort": False if self._effort() == "none" else None,
        }
        return agreed(switches)
