"""What a model's generation_config.json, or the server, says of fields that a request omits."""

from pydantic import BaseModel, ConfigDict, Field

from octavo.setting_types import Count


class GenerationDefaults(BaseModel):
    """For the sampling fields that a request leaves out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    max_new_tokens: Count | None = None
