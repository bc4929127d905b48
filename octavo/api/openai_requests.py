"""OpenAI's request bodies, translated into the internal request."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator

from octavo.api.body import Schema
from octavo.api.generation import GenerationRequest
from octavo.text.encoder import Conversation, Prompt

MOST_STOPS, LONGEST_STOP = 256, 4096


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _text_of(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind != "text":
            raise ValueError(
                f"a part of type {kind[:32]!r} is not supported: this model reads text"
            )
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError('each part should be {"type": "text", "text": a string}')
    return "\n".join(part["text"] for part in content)


def _one_prompt(value: Any) -> Any:
    if isinstance(value, list) and value and all(isinstance(p, str | list) for p in value):
        if len(value) > 1:
            raise ValueError("several prompts in one request are not supported")
        value = value[0]
    if isinstance(value, str) or (isinstance(value, list) and all(type(t) is int for t in value)):
        return value
    raise ValueError("Input should be a string or a list of token ids")


Integer = Annotated[int, BeforeValidator(_not_bool)]
Number = Annotated[float, BeforeValidator(_not_bool)]
Stops = Annotated[
    tuple[Annotated[str, Field(max_length=LONGEST_STOP)], ...], Field(max_length=MOST_STOPS)
]


class StreamOptions(Schema):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Schema):
    """What chat and text completions have in common."""

    ignored = frozenset({"user", "metadata", "store", "service_tier", "parallel_tool_calls"})
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "n": (1,),
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
        "logprobs": (False,),
        "top_logprobs": (0,),
        "prompt_logprobs": (),
        "logit_bias": ({},),
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "repetition_penalty": (1,),
        "min_p": (0,),
        "min_tokens": (0,),
        "stop_token_ids": ([],),
        "skip_special_tokens": (True,),
        "priority": (0,),
        "response_format": ({"type": "text"},),
        "structured_outputs": (),
        "guided_json": (),
        "guided_regex": (),
        "guided_choice": (),
        "guided_grammar": (),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "chat_template_kwargs": ({},),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }

    model: str | None = None
    max_tokens: Annotated[Integer, Field(ge=1)] | None = None
    temperature: Annotated[Number, Field(ge=0, le=1e6)] | None = None
    top_p: Annotated[Number, Field(ge=0, le=1)] | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None
    seed: Annotated[Integer, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Stops, BeforeValidator(_listed)] = ()
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def _request(
        self, prompt: Prompt, max_tokens: int | None, default: int | None
    ) -> GenerationRequest:
        return GenerationRequest(
            prompt=prompt,
            stream=self.stream,
            max_tokens=max_tokens,
            default_max_tokens=default,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stops=tuple(filter(None, self.stop)),
            ignore_eos=self.ignore_eos,
        )


class CompletionBody(Body):
    prompt: Annotated[str | list[int], PlainValidator(_one_prompt)]

    def translate(self) -> GenerationRequest:
        return self._request(self.prompt, self.max_tokens, default=16)


class Message(Schema):
    ignored = frozenset({"refusal", "annotations"})
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "tool_calls": ([],),
        "function_call": (),
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_text_of)] = ""
    name: str | None = None
    tool_call_id: str | None = None

    def translate(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role}


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Annotated[Integer, Field(ge=1)] | None = None

    def translate(self) -> GenerationRequest:
        conversation = Conversation([message.translate() for message in self.messages])
        return self._request(conversation, self.max_completion_tokens or self.max_tokens, None)
