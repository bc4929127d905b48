"""Reads the defaults for fields that a request omits from a model's generation_config.json."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import PydanticCustomError

from octavo.config.sampling_fields import with_sampling_fields
from octavo.config.types import Count
from octavo.errors import StartupError

_UNSUPPORTED = "unsupported_key"
_TokenId = Annotated[int, Field(ge=0)]


def _only(*neutral: object) -> AfterValidator:
    """Returns a validator for an unsupported key: it accepts only null and the no-op values."""

    def check(value: object) -> None:
        if value is not None and value not in neutral:
            raise PydanticCustomError(_UNSUPPORTED, "octavo lacks it, so it can only be null")

    return AfterValidator(check)


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


@with_sampling_fields()
class GenerationDefaults(BaseModel):
    """The keys of transformers' `GenerationConfig` that change an answer, and OpenAI's penalties.

    Left out are `max_length`, which publishers set to the context's length or leave at 20, and the
    keys that only tune beam search.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    do_sample: bool = True
    max_new_tokens: Count | None = None
    min_new_tokens: int | None = Field(default=None, ge=0)
    min_length: int | None = Field(default=None, ge=0)  # of the prompt and the answer
    suppress_tokens: list[_TokenId] | None = None
    begin_suppress_tokens: list[_TokenId] | None = None
    bad_words_ids: list[Annotated[list[_TokenId], Field(min_length=1)]] | None = None
    stop_strings: Annotated[list[str] | None, BeforeValidator(_listed)] = None

    # Unsupported. A model that sets one is refused, since it would not answer as it is meant to.
    num_beams: Annotated[Any, _only(1)] = None
    penalty_alpha: Annotated[Any, _only(0)] = None
    dola_layers: Annotated[Any, _only()] = None
    typical_p: Annotated[Any, _only(1)] = None
    top_h: Annotated[Any, _only()] = None
    epsilon_cutoff: Annotated[Any, _only(0)] = None
    eta_cutoff: Annotated[Any, _only(0)] = None
    no_repeat_ngram_size: Annotated[Any, _only(0)] = None
    encoder_no_repeat_ngram_size: Annotated[Any, _only(0)] = None
    encoder_repetition_penalty: Annotated[Any, _only(1)] = None
    exponential_decay_length_penalty: Annotated[Any, _only()] = None
    sequence_bias: Annotated[Any, _only([], {})] = None
    force_words_ids: Annotated[Any, _only([])] = None
    constraints: Annotated[Any, _only([])] = None
    forced_bos_token_id: Annotated[Any, _only()] = None
    forced_eos_token_id: Annotated[Any, _only()] = None
    guidance_scale: Annotated[Any, _only(1)] = None
    token_healing: Annotated[Any, _only(False)] = None
    watermarking_config: Annotated[Any, _only()] = None
    max_time: Annotated[Any, _only()] = None


def merge_defaults(
    path: Path, published: dict[str, Any], override: GenerationDefaults | None
) -> GenerationDefaults:
    """Applies `override_generation_config` to the `published` config, which came from `path`."""
    own = override.model_dump(exclude_unset=True) if override else {}
    if "temperature" in own:  # whoever sets one wants it used
        own = {"do_sample": True} | own
    values = {
        name: value
        for name, value in (published | own).items()
        if name in GenerationDefaults.model_fields and value is not None
    }
    try:
        return GenerationDefaults(**values)
    except ValidationError as error:
        problems = error.errors()
        lacking = [str(p["loc"][0]) for p in problems if p["type"] == _UNSUPPORTED]
        if not lacking:
            name, cause = problems[0]["loc"][0], problems[0]["msg"]
            raise StartupError(f"{path} has a bad {name}: {cause}") from None
        cleared = ", ".join(f'"{name}": null' for name in lacking)
        raise StartupError(
            f"{path} sets {' and '.join(lacking)}, which octavo lacks. To serve the model anyway, "
            f"give --override-generation-config '{{{cleared}}}'"
        ) from None
