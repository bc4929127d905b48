"""What a caller of `LLM` asks for, under vLLM's names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from octavo.engine.sampling_params import LogprobsMode


@dataclass
class StructuredOutputsParams:
    """What an answer must match. Give one of these."""

    json: str | Mapping[str, Any] | type[BaseModel] | None = None  # a JSON schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None


@dataclass(kw_only=True)
class SamplingParams:
    """How to sample a prompt's answers. Each field is that of the HTTP API.

    As in vLLM, the defaults below win over the model's generation_config.json.
    """

    n: int = 1
    max_tokens: int | None = 16  # None goes on until the context is full
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None  # alternatives for each token, beside the token itself
    prompt_logprobs: int | None = None
    logprobs_mode: LogprobsMode | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None


@dataclass(frozen=True)
class LoRARequest:
    """Names a LoRA adapter. With a `lora_path`, it is loaded on first use."""

    lora_name: str
    lora_int_id: int = 0  # with another id or path, an adapter of the same name is read again
    lora_path: str = ""
