"""Declares every server setting, once.

To add a setting, add a field to `Settings`, with a docstring under it. The field becomes a flag of
`octavo serve`, a key of serve_config.yaml and a row of docs/reference/settings.md (see flags.py),
and the docstring is its help text. It reaches the engine if `EngineConfig` has a field of the same
name.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from octavo.config import types
from octavo.config.generation_defaults import GenerationDefaults
from octavo.config.raw_settings import fallback_variables, normalize_keys
from octavo.config.types import Count, Milliseconds, Name, ReplicaRange, Replicas, Seconds
from octavo.engine.config import EngineConfig
from octavo.engine.sampling_params import LogprobsMode
from octavo.errors import StartupError
from octavo.models.loader.source import DEFAULT_MODEL, ModelSource
from octavo.routing.policies import STATEFUL_POLICIES, PolicyName

# These apply to the whole server. Every other setting may differ between the entries of `models`.
_SERVER_WIDE = {
    *("models", "task", "ingress_replicas", "shutdown_grace_s"),
    *("api_key_file", "admin_key_file", "allow_unauthenticated", "public_metrics"),
    *("allowed_origins", "allowed_hosts"),
    *("embedding_model", "embedding_replicas", "embedding_gpu_fraction", "allow_token_ids"),
    *("rerank_model", "rerank_replicas", "rerank_gpu_fraction"),
    *("record", "events_show_text", "request_log"),
}


class PoolPlan(NamedTuple):
    """One pool of generator replicas: what it does, how large it may be, and how it is routed."""

    role: Literal["generator", "prefill", "decode"]
    replicas: ReplicaRange
    policy: PolicyName

    @property
    def shares_tables(self) -> bool:
        """Whether all ingresses must use one routing table to route to this pool."""
        return self.policy in STATEFUL_POLICIES and self.replicas.max > 1


class PoolingPlan(NamedTuple):
    """An embedding model or a reranker to serve, with its replicas and their share of a GPU."""

    name: str
    source: ModelSource
    replicas: ReplicaRange
    gpu_fraction: float | None


class Settings(BaseModel):
    """The validated settings of a server, or of one of its models.

    Use `read_settings` to make one from flags or from a config file's keys.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )

    # ---- The model and its files

    model: Name = DEFAULT_MODEL
    """The model to serve: a Hugging Face hub id, a local folder, a GGUF file, or a GGUF file on the
    hub, as in `org/repo:Q4_K_M`."""
    models: types.ModelEntries = ()
    """Serve several models in place of `model`. Each entry of the list is a model's name, or a
    mapping with `model` and the settings that differ for it."""
    task: types.Task = "auto"
    """What `model` is for. `auto` tells from its files. An embedding model or a reranker is then
    served with no chat model beside it."""
    served_model_name: str | None = None
    """The model's name in the API. By default it is `model`."""
    revision: str | None = None
    """The branch, tag or commit to download from the hub."""
    download_dir: str | None = None
    """The folder to download models to. By default it is the Hugging Face cache."""
    local_files_only: bool = False
    """Download nothing, and use only the files that are already on disk."""
    node_cache_gib: float = Field(default=50, ge=0, le=1e6)
    """The most disk space on each node for quantised weights and compiled kernels, which make a
    later start faster. 0 keeps none."""
    hf_overrides: types.JsonObject = Field(default={})
    """JSON that is merged into the model's `config.json`."""
    backend: types.Backend = "auto"
    """What runs the model. `auto` picks `native` if octavo has its own code for the model."""
    trust_remote_code: bool = False
    """Run the Python files that come with the model."""
    onnx_file: Name | None = None
    """Run the model's `onnx/NAME.onnx` with ONNX Runtime. The value is the `NAME`."""

    # ---- LoRA adapters, embeddings and reranking

    lora_modules: types.AdapterPaths = Field(default={})
    """LoRA adapters in PEFT's format, as `NAME=PATH,NAME=PATH` or a mapping. A path is a folder
    or a hub id. A request selects an adapter by giving its name as `model`."""
    max_loras: int = Field(default=0, ge=0, le=255)
    """The most adapters at once, if some are to be loaded at run time. Every layer then has room
    for them, which slows all requests a little."""
    max_lora_rank: Count = Field(default=16, le=512)
    """The highest rank of an adapter that is loaded at run time."""
    embedding_model: Name | None = None
    """A sentence-transformers model to serve at `/v1/embeddings`."""
    embedding_replicas: Replicas | None = None
    """The number of embedding replicas, or a range such as `1-4`. By default it is 1."""
    embedding_gpu_fraction: types.Fraction | None = None
    """The share of a GPU that each embedding replica takes, beside generators with a
    `gpu_fraction`. By default it takes a whole GPU if one is spare, or else runs on the CPU."""
    allow_token_ids: bool = False
    """Let `/v1/embeddings` accept token ids, which must be from the embedding model's tokenizer."""
    rerank_model: Name | None = None
    """A cross-encoder or a Qwen3-Reranker, to serve at `/v1/rerank` and `/score`."""
    rerank_replicas: Replicas | None = None
    """The number of reranker replicas, or a range such as `1-4`. By default it is 1."""
    rerank_gpu_fraction: types.Fraction | None = None
    """As `embedding_gpu_fraction`, for the reranker."""

    # ---- Images

    language_model_only: bool = False
    """Serve a multimodal model as a text model, with no vision encoder."""
    max_images: Count = 100
    """The most images in one request, those of its earlier turns included."""
    allowed_media_domains: types.MediaHosts = ()
    """The hosts from which the server may download an image by its URL, such as `cdn.example.com`
    or `*.example.com`. By default it takes only `data:` URLs."""
    vision_replicas: Replicas | None = None
    """The number of vision encoder replicas, or a range such as `1-4`. By default it is 1, and 0
    while no generator is needed."""
    vision_gpu_fraction: float = Field(default=0.1, ge=0, le=0.5)
    """The part of its GPU that each generator leaves to a vision encoder, if no GPU is spare. With
    0, or with tensor parallelism, the encoder then runs on the CPU."""

    # ---- Prompts and sampling

    chat_template: str | None = None
    """A Jinja file, or `chatml`, to use in place of the model's chat template."""
    override_generation_config: Annotated[GenerationDefaults, types.FROM_JSON] | None = None
    """JSON that replaces keys of the model's `generation_config.json`, such as `temperature`,
    `do_sample`, `max_new_tokens` or `stop_strings`."""
    max_tokens_limit: Count | None = None
    """An upper limit on every request's `max_tokens`."""
    seed: int | None = None
    """The random seed for requests that have no `seed` of their own."""
    logprobs_mode: LogprobsMode = "before_temperature"
    """Which scores the `logprobs` of sampled tokens report, for requests that do not say. The
    default is after penalties and masks. `raw` is before those, and `processed` is after the
    temperature, top-k and top-p too."""

    # ---- Access control

    api_key_file: Name | None = None
    """A file with one API key on each line. It must exist on every node that runs an ingress."""
    admin_key_file: Name | None = None
    """A file of admin keys, which may also watch and abort the requests of other keys."""
    update_folders: types.Folders = ()
    """The folders from which an admin key may load new weights and adapters at run time. They must
    have the same files on every node that runs a generator."""
    allow_unauthenticated: bool = False
    """Allow a server with no API key to listen on an address other than loopback."""
    allowed_hosts: types.Hosts = ()
    """The domain names that requests may use to reach a server with no API key, such as
    `llm.example.com`, `*.example.com` or `*`."""
    allowed_origins: types.Origins = ()
    """The web origins that may call the API (CORS), or `*` for all. By default none may."""
    share_prefix_cache: bool = False
    """Let requests with different API keys reuse one another's prefix cache entries."""
    public_metrics: bool = False
    """Serve `/metrics` without asking for an API key."""

    # ---- Logs and recordings

    record: Name | None = None
    """A file to append the engine's events to, for `octavo replay`."""
    events_show_text: bool = False
    """Include the text of every request's answer in events and recordings."""
    request_log: Name | None = None
    """A file that gets one line for each request. By default the lines go to the ingress's log."""

    # ---- The device and the weights

    device: types.Device = "auto"
    """Where the model runs. `auto` picks a GPU if the cluster has one."""
    quantization: types.Quantization = "fp8"
    """The format of the weights in memory. `int8` and `w8a8` are for CPUs, and `w8a8` also rounds
    activations to int8. `none` keeps the weights in `dtype`, and bitsandbytes quantises to the
    last three. A quantised checkpoint keeps its own."""
    dtype: types.Dtype = "auto"
    """The type of unquantised weights. `auto` is the checkpoint's 16-bit type. `float32` also
    makes the KV cache float32."""
    tensor_parallel_size: Count = 1
    """The number of ranks that each generator's weights are split over. Each rank uses one GPU."""
    gpu_fraction: types.Fraction = 1
    """The share of a GPU that each generator takes, so that several models can be on one card. It
    gets that share of `gpu_memory_utilization`."""
    threads: Count | None = None
    """CPU threads for each generator or rank. By default each gets its share of the physical
    cores."""
    enforce_eager: bool = False
    """Run without CUDA graphs."""

    # ---- The KV cache

    max_model_len: Count | None = None
    """The context length: the most tokens in a prompt and its answer together. By default it is
    the model's own."""
    kv_cache_dtype: types.KvCacheDtype = "auto"
    """The type of the KV cache. `fp8` holds twice as many tokens, and loses some accuracy."""
    gpu_memory_utilization: float = Field(default=0.9, gt=0, le=1)
    """The fraction of a GPU's memory to use for the weights and the KV cache."""
    block_size: Count = Field(default=16, multiple_of=16)
    """The number of tokens in a KV cache block. It must be a multiple of 16."""
    num_blocks: Count | None = None
    """The number of blocks in the KV cache. By default, on a CPU, the cache takes at most half of
    the free memory."""
    disable_prefix_caching: bool = False
    """Turn the prefix cache off, so that every prompt is computed from its start."""

    # ---- The scheduler and speculative decoding

    max_num_seqs: Count = 256
    """The most sequences that one generator runs at once."""
    max_num_batched_tokens: Count | None = None
    """The most tokens in one step, which is also the chunk size of chunked prefill. By default it
    is 384 on a CPU and 2048 on a GPU. A lower value shortens the pauses in streams."""
    max_queued_tokens: Count | None = None
    """The most prompt tokens that may wait at one generator. Beyond that it answers 429. By
    default it is 512 times `max_num_batched_tokens`."""
    disable_speculation: bool = False
    """Turn speculative decoding off."""
    draft_model: Name | None = None
    """A small model with the same tokenizer, which proposes the tokens for speculative decoding."""

    # ---- Admission, streaming and time limits

    max_batch_size: Count = 16
    """The most new requests that `serve.batch` hands to the engine together. This does not limit
    the running batch: `max_num_seqs` does."""
    batch_wait_ms: Milliseconds = 3
    """How long `serve.batch` waits for more requests. It does not wait if the engine is idle."""
    warmup_batches: types.Counts = (1, 8, 16)
    """The batch sizes to run once before the server takes requests."""
    stream_interval_ms: Milliseconds = 50
    """How long a stream collects tokens before it sends them as one chunk. An answer's first and
    last tokens are sent at once."""
    request_timeout_s: Annotated[Seconds, Field(gt=0)] = 1800
    """The time after which an unfinished request ends with an error."""
    shutdown_grace_s: Seconds = 25
    """How long `octavo serve` or `octavo route` lets open requests finish after SIGTERM."""

    # ---- Replicas, routing and autoscaling

    min_replicas: int = Field(default=1, ge=0)
    """The fewest generator replicas. A range such as `1-4` also sets `max_replicas`."""
    max_replicas: types.CountOrAuto | None = None
    """The most generator replicas, or `auto` for as many as the cluster has room for. By default it
    is `min_replicas`, and at least 1."""
    routing_policy: types.Policy = "cache_aware"
    """How a generator is chosen for each request."""
    prefill_replicas: Replicas | None = None
    """The number of prefill replicas, or a range such as `1-4`. Giving this or `decode_replicas`
    turns on disaggregated prefill, which does not use `min_replicas`, `max_replicas` or
    `routing_policy`."""
    decode_replicas: Replicas | None = None
    """The number of decode replicas, or a range such as `1-4`. If only one of the two pools is
    given, the other has 1 replica."""
    prefill_policy: types.Policy = "round_robin"
    """How a prefill replica is chosen for each request."""
    decode_policy: types.Policy = "manual"
    """How a decode replica is chosen for each request."""
    ingress_replicas: Replicas | None = None
    """The number of ingress replicas, or a range such as `1-4`. By default it ranges from 1 to
    the largest number of generators."""
    upscale_delay_s: Seconds = 30
    """How long the load must stay high before the autoscaler adds replicas."""
    downscale_delay_s: Seconds = 600
    """How long the load must stay low before the autoscaler removes replicas."""
    max_surge_percent: int = Field(default=0, ge=0, le=100)
    """How many extra generators a redeploy starts before it stops old ones, as a percentage."""

    # ---- Accepted so that vLLM's command lines work

    enable_prefix_caching: bool = True
    """Accepted for vLLM compatibility. Turning it off is the same as `disable_prefix_caching`."""
    enable_chunked_prefill: bool = True
    """Accepted for vLLM compatibility. Chunked prefill is always on."""
    enable_lora: bool = True
    """Accepted for vLLM compatibility. `lora_modules` is enough to turn LoRA on."""
    enable_auto_tool_choice: bool = True
    """Accepted for vLLM compatibility. Automatic tool choice is always on."""
    tool_call_parser: str | None = None
    """Accepted for vLLM compatibility, and ignored. The format is read from the chat template."""
    reasoning_parser: str | None = None
    """Accepted for vLLM compatibility, and ignored. The format is read from the chat template."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        """Refuses values that are valid alone, but that contradict each other or cannot be met."""
        if isinstance(self.max_replicas, int) and self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas ({self.min_replicas}) is above max_replicas")
        if not self.enable_chunked_prefill:
            raise ValueError("enable_chunked_prefill cannot be off; raise max_num_batched_tokens")
        if not self.enable_auto_tool_choice:
            raise ValueError("enable_auto_tool_choice cannot be off; send tool_choice none")
        if self.ingress_replicas and not self.ingress_replicas.min:
            raise ValueError("ingress_replicas must be at least 1")
        if (self.lora_modules or self.max_loras) and not self.enable_lora:
            given = "lora_modules" if self.lora_modules else "max_loras"
            raise ValueError(f"{given} is given, but enable_lora is off")
        if self.models and self.lora_modules:
            raise ValueError(
                "lora_modules belongs in the entry of models that the adapters are for"
            )
        if self.name in self.lora_modules:
            raise ValueError(f"an adapter has the model's own name, {self.name!r}")
        self._check_pooling("embed", "embedding")
        self._check_pooling("rerank", "rerank")
        if self.gpu_fraction < 1 < self.tensor_parallel_size:
            raise ValueError(
                "gpu_fraction needs a tensor_parallel_size of 1: ranks take whole GPUs"
            )
        if self.draft_model and self.disable_speculation:
            raise ValueError("draft_model is given, but disable_speculation is on")
        if self.record and self.record == self.request_log:
            raise ValueError("record and request_log cannot be one file")
        if self.models and "model" in self.model_fields_set:
            raise ValueError("give model or models, not both")
        return self

    def _check_pooling(self, task: str, prefix: str) -> None:
        """Checks the settings of the embedding model, or those of the reranker."""
        given = self.model_dump(exclude_none=True)
        if self.task == task and (self.models or f"{prefix}_model" in given):
            other = "models" if self.models else f"{prefix}_model"
            raise ValueError(f"model is served for the task {task}, so {other} cannot be given")
        may_be_model = self.task == "auto" and "model" in self.model_fields_set
        for name in f"{prefix}_replicas", f"{prefix}_gpu_fraction":
            if name in given and not (task in self.pooling or may_be_model):
                raise ValueError(f"{name} is given, but no {prefix}_model")
        if f"{prefix}_gpu_fraction" in given and self.device == "cpu":
            raise ValueError(f"{prefix}_gpu_fraction is given, but device is cpu")

    # ---- Values that follow from the settings

    @property
    def name(self) -> str:
        """The model's name in the API."""
        return self.served_model_name or self.model

    @property
    def note(self) -> str | None:
        """A line that tells the user which of the given settings have no effect, if any."""
        models, flags = self.each_model(), []
        if any(model.tool_call_parser for model in models):
            flags.append("--tool-call-parser")
        if any(model.reasoning_parser for model in models):
            flags.append("--reasoning-parser")
        reason = "not needed, since octavo reads the format from the chat template"
        return f"{' and '.join(flags)}: {reason}" if flags else None

    @property
    def pools(self) -> list[PoolPlan]:
        """The model's one pool of generators, or its prefill pool and then its decode pool.

        Requests are sent to the last pool.
        """
        if not (self.prefill_replicas or self.decode_replicas):
            # `auto` counts as the default until `Capacity` has put a number in its place.
            given = self.max_replicas if isinstance(self.max_replicas, int) else 1
            replicas = ReplicaRange(self.min_replicas, max(given, self.min_replicas))
            return [PoolPlan("generator", replicas, self.routing_policy)]
        return [
            PoolPlan("prefill", self.prefill_replicas or ReplicaRange(1, 1), self.prefill_policy),
            PoolPlan("decode", self.decode_replicas or ReplicaRange(1, 1), self.decode_policy),
        ]

    @property
    def pooling(self) -> dict[str, PoolingPlan]:
        """The embedding model and the reranker, where there is one, by task."""
        plans: dict[str, PoolingPlan] = {}
        for task, model, replicas, share in [
            ("embed", self.embedding_model, self.embedding_replicas, self.embedding_gpu_fraction),
            ("rerank", self.rerank_model, self.rerank_replicas, self.rerank_gpu_fraction),
        ]:
            sizes = replicas or ReplicaRange(1, 1), share
            if self.task == task:
                plans[task] = PoolingPlan(self.name, self.source, *sizes)
            elif model:
                source = replace(self.source_of(model), trust_remote_code=self.trust_remote_code)
                plans[task] = PoolingPlan(model, source, *sizes)
        return plans

    @property
    def vision_encoders(self) -> ReplicaRange:
        """The number of vision encoder replicas, for a model that takes images."""
        return self.vision_replicas or ReplicaRange(min(self.pools[-1].replicas.min, 1), 1)

    @property
    def max_ranks(self) -> int:
        """The number of tensor-parallel ranks when every pool is at its largest."""
        return self.tensor_parallel_size * sum(pool.replicas.max for pool in self.pools)

    def with_task(self, task: str) -> "Settings":
        """Returns these settings with the task that `auto` has turned out to mean."""
        return _validate(self.model_dump(exclude_unset=True) | {"task": task}, {})

    def each_model(self) -> list["Settings"]:
        """Returns the settings of each served chat model.

        An entry of `models` inherits the top-level settings, and its own keys override them.
        """
        if self.task in ("embed", "rerank"):
            return []
        shared = self.model_dump(exclude_unset=True, exclude=_SERVER_WIDE)
        each: list[Settings] = []
        names: set[str] = set()
        for number, entry in enumerate(self.models, 1):
            try:
                own = normalize_keys(entry, Settings.model_fields)
                if misplaced := sorted(own.keys() & _SERVER_WIDE):
                    raise StartupError(f"{misplaced[0]} is for the whole server, not for one model")
                if "model" not in own:
                    raise StartupError("it lacks model")
                settings = _validate(shared | own, {})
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
    def source(self) -> ModelSource:
        """Where the model's files come from."""
        own = self.model_dump(include={"revision", "trust_remote_code", "onnx_file"})
        return replace(self.source_of(self.model), **own)

    def source_of(self, model: str) -> ModelSource:
        """Returns where the files of an adapter, a draft model or a pooling model come from."""
        return ModelSource(model, None, self.download_dir, self.local_files_only)

    def engine_config(self, **resolved: Any) -> EngineConfig:
        """Returns the settings that the engine has fields for. `resolved` overrides any of them."""
        shared = self.model_dump(include=set(EngineConfig.__dataclass_fields__))
        shared["disable_prefix_caching"] |= not self.enable_prefix_caching
        shared["source"] = self.source
        shared["lora_modules"] = {n: self.source_of(p) for n, p in self.lora_modules.items()}
        shared["draft_model"] = self.draft_model and self.source_of(self.draft_model)
        return EngineConfig(**shared | resolved)


def read_settings(given: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Settings:
    """Validates flags or config keys. Environment variables fill in some that are not given.

    Raises a `StartupError` whose one line names the first mistake.
    """
    values = normalize_keys(given, Settings.model_fields)
    variables = fallback_variables(values, environ)
    values |= {name: environ[variable] for name, variable in variables.items()}
    return _validate(values, variables)


def _validate(values: dict[str, Any], variables: Mapping[str, str]) -> Settings:
    """Builds the settings. An error also names the variable, if the bad value came from one."""
    try:
        return Settings(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        message = problem["msg"].removeprefix("Value error, ")
        if place := [str(part) for part in problem["loc"]]:
            origin = f" (from {variables[place[0]]})" if place[0] in variables else ""
            message = f"setting {'.'.join(place)}{origin} is {problem['input']!r}: {message}"
        raise StartupError(message) from None
