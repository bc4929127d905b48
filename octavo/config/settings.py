"""Every setting, declared once. Its flag, config key and line in the docs come from here."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from octavo.config.generation_defaults import GenerationDefaults
from octavo.config.types import (
    POLICY,
    Count,
    Milliseconds,
    Name,
    Range,
    Replicas,
    Seconds,
    adapter_paths,
    check_yaml_number,
    from_json,
    host_list,
    model_entries,
    number_list,
    origin_list,
    read_range,
    words,
)
from octavo.engine.config import EngineConfig
from octavo.errors import StartupError
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource
from octavo.routing.policies import REMEMBERING, PolicyName

# Where a setting comes from when neither a flag nor a key gives it.
VARIABLES = {
    "model": ("MODEL_PATH", "TINY_VLLM_MODEL"),
    "device": ("TINY_VLLM_DEVICE",),
    "dtype": ("TINY_VLLM_DTYPE",),
    "max_model_len": ("MAX_MODEL_LEN",),
    "gpu_memory_utilization": ("GPU_MEMORY_UTILIZATION",),
    "tensor_parallel_size": ("TENSOR_PARALLEL_SIZE",),
}
# These belong to the server, and the rest to each model.
_SERVER_WIDE = {
    *("models", "ingress_replicas", "shutdown_grace_s"),
    *("api_key_file", "admin_key_file", "allow_unauthenticated", "public_metrics"),
    *("allowed_origins", "allowed_hosts"),
    *("embedding_model", "embedding_replicas", "allow_token_ids"),
    *("record", "events_show_text", "request_log"),
}
# vLLM has users name a checkpoint's format. Here it is read from the checkpoint.
_STORED_FP8 = dict.fromkeys(["compressed-tensors", "fbgemm_fp8", "modelopt"], "fp8")
_BITSANDBYTES = {"bitsandbytes": "nf4", "bnb_int8": "bnb-int8"}


class PoolPlan(NamedTuple):
    role: Literal["generator", "prefill", "decode"]
    replicas: Range
    policy: PolicyName

    @property
    def shares_tables(self) -> bool:
        return self.policy in REMEMBERING and self.replicas.most > 1


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    model: str = Field(
        default=DEFAULT_MODEL,
        min_length=1,
        description="A hub id or a folder.",
    )
    models: Annotated[tuple[dict[str, Any], ...], BeforeValidator(model_entries)] = Field(
        default=(),
        description="Several models in place of `model`: a list, each with any keys of its own.",
    )
    served_model_name: str | None = Field(
        default=None, description="The name that the API reports, if not `model`."
    )
    revision: str | None = Field(default=None, description="A branch, tag or commit on the hub.")
    download_dir: str | None = Field(
        default=None, description="Where downloads go, if not to the hub client's cache."
    )
    local_files_only: bool = Field(
        default=False, description="Use only what is downloaded already."
    )
    hf_overrides: Annotated[dict[str, Any], BeforeValidator(from_json)] = Field(
        default={}, description="JSON that is merged into the model's `config.json`."
    )
    backend: Annotated[Literal["auto", "native", "transformers", "onnx"], words()] = Field(
        default="auto", description="`auto` is `native` wherever the model has native code."
    )
    trust_remote_code: bool = Field(
        default=False, description="Run the Python files that come with the model."
    )
    onnx_file: Name | None = Field(
        default=None, description="Runs `onnx/NAME.onnx` of the model with ONNX Runtime."
    )
    lora_modules: Annotated[dict[Name, Name], BeforeValidator(adapter_paths)] = Field(
        default={},
        description="PEFT adapters, as `NAME=PATH,NAME=PATH` or a mapping. "
        "A path is a folder or a hub id, and a request names one as its `model`.",
    )
    enable_lora: bool = Field(default=True, description="vLLM's switch for `lora_modules`.")
    embedding_model: Name | None = Field(
        default=None, description="A sentence-transformers model, for `/v1/embeddings`."
    )
    embedding_replicas: Replicas | None = Field(
        default=None, description="A count, or a range such as `1-4`. By default 1."
    )
    allow_token_ids: bool = Field(
        default=False,
        description="`/v1/embeddings` takes token ids as the embedding model's own.",
    )
    chat_template: str | None = Field(
        default=None, description="A Jinja file, or `chatml`, in place of the model's template."
    )
    override_generation_config: Annotated[GenerationDefaults, BeforeValidator(from_json)] | None = (
        Field(
            default=None,
            description="JSON that replaces keys of the model's `generation_config.json`, such as "
            "`temperature`, `do_sample`, `max_new_tokens` or `stop_strings`.",
        )
    )
    max_tokens_limit: Count | None = Field(
        default=None, description="Caps a request's `max_tokens`."
    )
    seed: int | None = Field(
        default=None, description="Seeds the draws for requests that bring no seed."
    )
    enable_auto_tool_choice: bool = Field(
        default=True, description="vLLM's switch for what is always on here."
    )
    tool_call_parser: str | None = Field(
        default=None, description="vLLM's, and not needed: the chat template shows the format."
    )
    reasoning_parser: str | None = Field(
        default=None, description="vLLM's, and not needed: the chat template shows the format."
    )

    api_key_file: str | None = Field(
        default=None,
        min_length=1,
        description="A file of API keys, one a line, on every node that runs an ingress.",
    )
    admin_key_file: Name | None = Field(
        default=None,
        description="A file of keys that may also watch and abort everyone's requests.",
    )
    allow_unauthenticated: bool = Field(
        default=False, description="Serve beyond loopback though there is no API key."
    )
    allowed_hosts: Annotated[tuple[str, ...], BeforeValidator(host_list)] = Field(
        default=(),
        description="The domain names under which a server with no key answers, such as "
        "`llm.example.com`, `*.example.com` or `*`.",
    )
    share_prefix_cache: bool = Field(
        default=False, description="Different API keys reuse one another's cached prompts."
    )
    public_metrics: bool = Field(default=False, description="`/metrics` needs no API key.")
    record: Name | None = Field(
        default=None, description="A file to append the engine's events to, for `octavo replay`."
    )
    events_show_text: bool = Field(
        default=False, description="Events and recordings hold the text of everyone's answers."
    )
    request_log: Name | None = Field(
        default=None, description="A file for each request's line, in place of the ingress's log."
    )
    allowed_origins: Annotated[tuple[str, ...], BeforeValidator(origin_list)] = Field(
        default=(), description="The web origins that may call the API, or `*`. By default none."
    )

    device: Annotated[Literal["auto", "cpu", "cuda"], words(gpu="cuda", **{"cuda:0": "cuda"})] = (
        Field(default="auto", description="`auto` takes a GPU where the cluster has one.")
    )
    quantization: Annotated[
        Literal["fp8", "int8", "none", "nf4", "fp4", "bnb-int8"],
        words(false="none", no="none", off="none", **_STORED_FP8, **_BITSANDBYTES),
    ] = Field(
        default="fp8",
        description="`int8` is for CPUs, and `none` keeps the weights in `dtype`. "
        "The last three are bitsandbytes'.",
    )
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], words(fp8_e4m3="fp8")] = Field(
        default="auto", description="`fp8` fits twice the tokens in the KV cache, at some accuracy."
    )
    enforce_eager: bool = Field(default=False, description="Use no CUDA graphs.")
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        words(bf16="bfloat16", fp16="float16", half="float16", fp32="float32", float="float32"),
    ] = Field(
        default="auto",
        description="Of unquantised weights; `auto` is the checkpoint's 16 bits. "
        "`float32` also makes the KV cache float32.",
    )
    tensor_parallel_size: Count = Field(
        default=1, description="Ranks that share each generator's weights, with a GPU each."
    )
    threads: Count | None = Field(
        default=None,
        description="For each generator or rank. By default its share of the physical cores.",
    )
    max_model_len: Count | None = Field(
        default=None, description="Prompt and answer together, in tokens. By default the model's."
    )
    gpu_memory_utilization: float = Field(
        default=0.9, gt=0, le=1, description="The share of a GPU for weights and the KV cache."
    )
    block_size: Count = Field(
        default=16, multiple_of=16, description="Tokens in a KV block, a multiple of 16."
    )
    num_blocks: Count | None = Field(
        default=None,
        description="Blocks in the KV pool. By default, on a CPU, at most half the free memory.",
    )
    disable_prefix_caching: bool = Field(default=False, description="Compute every prompt whole.")
    enable_prefix_caching: bool = Field(
        default=True, description="vLLM's spelling: `false` is `disable_prefix_caching`."
    )
    enable_chunked_prefill: bool = Field(
        default=True, description="vLLM's switch for what is always on here."
    )
    disable_speculation: bool = Field(default=False, description="Guess no tokens ahead.")
    draft_model: Name | None = Field(
        default=None, description="A small model with the same tokeniser, to guess tokens ahead."
    )
    max_num_seqs: Count = Field(
        default=256, description="Requests that one generator runs at once."
    )
    max_num_batched_tokens: Count | None = Field(
        default=None,
        description="Tokens in one step: 384 on a CPU, 2048 on a GPU. "
        "Fewer shortens the gaps in streams.",
    )
    max_queued_tokens: Count | None = Field(
        default=None,
        description="Prompt tokens that may wait at one generator before it answers 429. "
        "By default 512 steps' worth.",
    )

    max_batch_size: Count = Field(
        default=16, description="Arrivals that `serve.batch` admits together."
    )
    batch_wait_ms: Milliseconds = Field(
        default=3, description="How long `serve.batch` waits for more, unless the engine is idle."
    )
    warmup_batches: Annotated[tuple[Count, ...], BeforeValidator(number_list)] = Field(
        default=(1, 8, 16), description="Batch sizes to run before serving."
    )
    stream_interval_ms: Milliseconds = Field(
        default=50,
        description="How long tokens gather into a chunk. A first or last token goes at once.",
    )
    min_replicas: int = Field(
        default=1,
        ge=0,
        description="The fewest generators, or a range such as `1-4`, which also sets the most.",
    )
    max_replicas: Count | None = Field(
        default=None, description="The most generators. By default `min_replicas`, and at least 1."
    )
    routing_policy: Annotated[PolicyName, POLICY] = Field(
        default="cache_aware", description="How a request finds its generator."
    )
    prefill_replicas: Replicas | None = Field(
        default=None,
        description="A count, or a range such as `1-4`. This or the next splits the generators "
        "into two pools, in place of the three settings above.",
    )
    decode_replicas: Replicas | None = Field(
        default=None,
        description="A count, or a range such as `1-4`. The pool that is not given has 1.",
    )
    prefill_policy: Annotated[PolicyName, POLICY] = Field(
        default="round_robin", description="For the prefill pool."
    )
    decode_policy: Annotated[PolicyName, POLICY] = Field(
        default="manual", description="For the decode pool."
    )
    ingress_replicas: Replicas | None = Field(
        default=None,
        description="A count, or a range such as `1-4`. By default from 1 to the most generators.",
    )
    upscale_delay_s: Seconds = Field(
        default=30, description="How long more replicas must be needed before they start."
    )
    downscale_delay_s: Seconds = Field(
        default=600, description="How long fewer must be enough before some stop."
    )
    max_surge_percent: int = Field(
        default=0,
        ge=0,
        le=100,
        description="Extra generators that a redeploy starts before it stops old ones.",
    )
    request_timeout_s: Annotated[Seconds, Field(gt=0)] = Field(
        default=1800, description="A request ends with an error after this long."
    )
    shutdown_grace_s: Seconds = Field(
        default=25, description="How long `octavo serve` lets open requests finish after SIGTERM."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_replicas > self.most_replicas:
            raise ValueError(f"min_replicas ({self.min_replicas}) is above max_replicas")
        if not self.enable_chunked_prefill:
            raise ValueError("enable_chunked_prefill cannot be off; raise max_num_batched_tokens")
        if not self.enable_auto_tool_choice:
            raise ValueError("enable_auto_tool_choice cannot be off; send tool_choice none")
        if self.ingress_replicas and not self.ingress_replicas.least:
            raise ValueError("ingress_replicas must be at least 1")
        if self.lora_modules and not self.enable_lora:
            raise ValueError("lora_modules is given, but enable_lora is off")
        if self.models and self.lora_modules:
            raise ValueError(
                "lora_modules belongs in the entry of models that the adapters are for"
            )
        if self.name in self.lora_modules:
            raise ValueError(f"an adapter has the model's own name, {self.name!r}")
        if self.embedding_replicas and not self.embedding_model:
            raise ValueError("embedding_replicas is given, but no embedding_model")
        if self.draft_model and self.disable_speculation:
            raise ValueError("draft_model is given, but disable_speculation is on")
        if self.record and self.record == self.request_log:
            raise ValueError("record and request_log cannot be one file")
        if self.models and "model" in self.model_fields_set:
            raise ValueError("give model or models, not both")
        return self

    @property
    def note(self) -> str | None:
        """One line on the settings that were given and have no effect."""
        names = "tool_call_parser", "reasoning_parser"
        given = [name for name in names if any(getattr(own, name) for own in self.each_model())]
        if not given:
            return None
        flags = " and ".join("--" + name.replace("_", "-") for name in given)
        return f"{flags}: not needed, since octavo reads the format from the chat template"

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or max(self.min_replicas, 1)

    @property
    def pools(self) -> list[PoolPlan]:
        """Requests go to the last."""
        if not (self.prefill_replicas or self.decode_replicas):
            replicas = Range(self.min_replicas, self.most_replicas)
            return [PoolPlan("generator", replicas, self.routing_policy)]
        return [
            PoolPlan("prefill", self.prefill_replicas or Range(1, 1), self.prefill_policy),
            PoolPlan("decode", self.decode_replicas or Range(1, 1), self.decode_policy),
        ]

    @property
    def most_ranks(self) -> int:
        return self.tensor_parallel_size * sum(pool.replicas.most for pool in self.pools)

    def each_model(self) -> list["Settings"]:
        """An entry's own keys go over those that all share."""
        shared = self.model_dump(exclude_unset=True, exclude=_SERVER_WIDE)
        each: list[Settings] = []
        names: set[str] = set()
        for number, entry in enumerate(self.models, 1):
            try:
                own = _named(entry)
                if misplaced := sorted(own.keys() & _SERVER_WIDE):
                    raise StartupError(f"{misplaced[0]} is for the whole server, not for one model")
                if "model" not in own:
                    raise StartupError("it lacks model")
                settings = _validated(shared | own, {})
                if settings.name in names:
                    raise StartupError(f"{settings.name!r} is taken; give it a served_model_name")
                if taken := sorted(names & settings.lora_modules.keys()):
                    raise StartupError(f"the adapter's name {taken[0]!r} is taken")
                names |= {settings.name, *settings.lora_modules}
                each.append(settings)
            except StartupError as error:
                raise StartupError(f"entry {number} of models: {error}") from None
        return each or [self]

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def source(self) -> ModelSource:
        own = self.model_dump(include={"revision", "trust_remote_code", "onnx_file"})
        return replace(self.source_of(self.model), **own)

    def source_of(self, model: str) -> ModelSource:
        """Of an adapter, a draft model or an embedding model."""
        return ModelSource(model, None, self.download_dir, self.local_files_only)

    def engine_config(self, **resolved: Any) -> EngineConfig:
        shared = self.model_dump(include=set(EngineConfig.__dataclass_fields__))
        shared["disable_prefix_caching"] |= not self.enable_prefix_caching
        shared["source"] = self.source
        shared["lora_modules"] = {n: self.source_of(p) for n, p in self.lora_modules.items()}
        shared["draft_model"] = self.draft_model and self.source_of(self.draft_model)
        return EngineConfig(**shared | resolved)


def read_settings(given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    values = _named(given)
    origins = {}
    for name, variables in VARIABLES.items():
        for variable in variables:
            listed = name == "model" and values.get("models")
            if name not in values and not listed and environ.get(variable):
                values[name], origins[name] = environ[variable], f" (from {variable})"
    return _validated(values, origins)


def _validated(values: dict[str, Any], origins: Mapping[str, str]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if place := [str(part) for part in problem["loc"]]:
            name = ".".join(place) + origins.get(place[0], "")
            message = f"setting {name} is {problem['input']!r}: {message}"
        raise StartupError(message) from None


def _named(given: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in given.items():
        name = str(key).lstrip("-").replace("-", "_")
        if name not in Settings.model_fields:
            raise StartupError(_unknown(str(key), name))
        if name in values:
            raise StartupError(f"setting {name} is given twice")
        if value is None and name.endswith("_key_file"):
            raise StartupError(f"{name} has no value: give it a file, or leave it out")
        if value is not None:
            check_yaml_number(name, value)
            values[name] = value
    return _with_replica_range(values)


def _with_replica_range(values: dict[str, Any]) -> dict[str, Any]:
    """Turns a range under `min_replicas` into it and `max_replicas`."""
    given = values.get("min_replicas")
    if not isinstance(given, str | list) or str(given).strip().isdecimal():
        return values
    try:
        least, most = read_range(given)
    except ValueError as error:
        raise StartupError(f"setting min_replicas is {given!r}: {error}") from None
    if str(values.get("max_replicas", most)) != str(most):
        raise StartupError(f"min_replicas is the range {given!r}, so leave max_replicas out")
    return values | {"min_replicas": least, "max_replicas": most}


def _unknown(key: str, name: str) -> str:
    if name in ("host", "port"):
        return f"{name} belongs under http_options, not under args"
    if name == "api_key":
        return "Ray logs args, so api_key cannot be there: use api_key_file or OCTAVO_API_KEY"
    nearest = difflib.get_close_matches(name.lower(), Settings.model_fields, n=1, cutoff=0)[0]
    return f"unknown setting {key!r}; the nearest is {nearest!r}"
