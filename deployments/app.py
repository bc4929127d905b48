"""Builds the Ray Serve application from the settings. serve_config.yaml names `build`."""

import math
import re
from pathlib import Path
from typing import Any

import ray
from ray import serve

from deployments.actors import model_versions
from deployments.actors.routing_table import ACTOR_NAME, RoutingTableActor
from deployments.autoscaling import autoscaling_config, by_reported_load
from deployments.detokenizer import Detokenizer
from deployments.embedder import Embedder
from deployments.generator import Generator
from deployments.ingress import ChatDeployments, Ingress
from deployments.key_policy import needed_variables
from deployments.ray_compat import ON_HEAD_NODE, USES_HAPROXY, serve_logger
from deployments.replica_pool import PoolHandle
from deployments.request_router import SelectorRouter
from deployments.tokenizer import Tokenizer
from deployments.vision_encoder import VisionEncoder
from octavo import fingerprint
from octavo.api.middleware.body_limit import LARGEST_BODY
from octavo.config.capacity import Capacity
from octavo.config.served_model import (
    PoolingConfig,
    ServedModel,
    resolve,
    resolve_pooling,
    resolve_task,
)
from octavo.config.settings import Settings, read_settings
from octavo.config.types import ReplicaRange
from octavo.errors import StartupError
from octavo.frontend.pooling import STAGES

# The controller's environment, which proxies and replicas inherit. serve_config.yaml repeats it.
CONTROLLER_ENV = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    # Otherwise Serve waits for a frozen replica to finish its requests, and its GPU stays taken.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH": (
        "deployments.ray_compat.run_proxies_beside_ingresses"
    ),
}
_REPLICA_ENV = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(8 * LARGEST_BODY),
    "TOKENIZERS_PARALLELISM": "false",
}
# Serve's limit on a replica's ongoing calls.
# It is well above what the generators' queues hold, so that overload gets a 429 and not a wait.
_MAX_CALLS = 8192
# Custom resources that a cluster may declare. GPU_WORKERS is how many GPUs it can launch, since
# no public call of Ray's lists node types that are at zero. FRONT marks the nodes that host the
# ingress, the tokenizer and the detokenizer.
GPU_WORKERS, FRONT = "octavo_gpu_workers", "octavo_front"


def build(args: dict[str, Any]) -> serve.Application:
    """Returns the application for the `args` of a Serve config file."""
    try:
        settings = resolve_task(read_settings(args))
        if settings.note:
            serve_logger.warning(settings.note)
        models = [resolve(each) for each in settings.each_model()]
        return assemble(settings, models, resolve_pooling(settings))
    except StartupError as error:
        raise error.with_traceback(None) from None  # `serve status` shows the whole traceback


def cluster_capacity() -> Capacity:
    """Returns what the live nodes have, with the GPUs that the cluster says that it can launch."""
    resources = ray.cluster_resources()
    gpus = int(max(resources.get("GPU", 0), math.ceil(resources.get(GPU_WORKERS, 0))))
    cpus = math.inf if GPU_WORKERS in resources else resources.get("CPU", 0)
    machines = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    return Capacity(gpus, cpus, max(machines, 1))


def deployment(target: Any, drain_seconds: float, attempts: int, **options: Any) -> Any:
    """Makes a Serve deployment with the options that all of octavo's share.

    A replica that stops gets `drain_seconds` to finish its requests. The deployment fails after
    `attempts` failed starts. The option `actor` is merged into `ray_actor_options`.
    """
    actor = {"num_cpus": 0, "num_gpus": 0, "runtime_env": {"env_vars": _REPLICA_ENV}}
    return serve.deployment(
        target,
        max_ongoing_requests=_MAX_CALLS,
        max_constructor_retry_count=attempts,
        graceful_shutdown_timeout_s=drain_seconds,
        health_check_period_s=2,
        health_check_timeout_s=5,  # three misses in a row end a replica
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        ray_actor_options=actor | options.pop("actor", {}),
        **options,
    )


def assemble(
    settings: Settings,
    models: list[ServedModel],
    pooling: list[PoolingConfig],
    attempts: int = 3,
    progress_file: Path | None = None,
) -> serve.Application:
    """Binds the deployments for these models into one application, sized for the current cluster.

    A deployment fails after `attempts` failed starts of a replica. Generators write how far their
    weights have loaded to `progress_file`.
    """
    capacity, resources = cluster_capacity(), ray.cluster_resources()
    per_model = capacity.with_max_replicas(settings)
    drain_seconds = max(own.request_timeout_s for own in per_model or [settings])
    on_front_node = {"resources": {FRONT: 1}} if FRONT in resources else {}
    max_generators = sum(plan.replicas.max for own in per_model for plan in own.pools)
    machines = capacity.machines
    ranks_per_machine = math.ceil(sum(own.max_ranks for own in per_model) / machines)
    # The GPUs that an autoscaled cluster can launch are not spare: they cost money.
    spare_gpus = 0 if GPU_WORKERS in resources else capacity.gpus
    spare_gpus -= capacity.gpus_needed(settings, per_model)

    def take_spare_gpus(count: int) -> bool:
        nonlocal spare_gpus
        if enough := count <= spare_gpus:
            spare_gpus -= count
        return enough

    def name_for(kind: str, model: ServedModel) -> str:
        """A redeploy that adds a pool or a model keeps the name that the ingresses call."""
        return kind if model is models[0] else f"{kind}-{_name_suffix(model.name)}"

    def light_stage(target: Any, replicas: ReplicaRange, **options: Any) -> Any:
        """Makes a deployment that reserves no CPU, and scales on the CPU time that it uses."""
        defaults = {"actor": on_front_node, "max_surge_percent": 100}
        defaults |= _rpc_options(autoscaling_config(settings, replicas, _MAX_CALLS))
        return deployment(target, drain_seconds, attempts, **defaults | options)

    def generator_pools(own: Settings, model: ServedModel) -> list[PoolHandle]:
        """Binds one model's generators: a single pool, or a prefill pool and a decode pool."""
        on_gpu = capacity.gives_gpu(own)
        device = "cuda" if on_gpu else "cpu"
        config = model.engine_config(own, device=device, replicas_per_machine=ranks_per_machine)
        target_requests = min(own.max_num_seqs, 128 if on_gpu else 16)
        pools: list[PoolHandle] = []
        for plan in own.pools:
            name = name_for("Prefill" if plan.role == "prefill" else "Generator", model)
            scaling = autoscaling_config(own, plan.replicas, target_requests)
            generators = deployment(
                Generator,
                own.request_timeout_s,
                attempts,
                name=name,
                max_surge_percent=own.max_surge_percent,
                **_rpc_options(scaling, report_seconds=2 if plan.replicas.max > 1 else 60),
                **_placement(own, on_gpu) | _routing_table_options(pools, on_front_node),
            )
            prefill = pools[0] if pools else None
            arguments = config, own, model.vocabulary, target_requests, progress_file, prefill
            pools.append(PoolHandle(name, plan, generators.bind(*arguments)))
        return pools

    def vision_encoder(own: Settings, model: ServedModel) -> tuple[Any, Settings]:
        """Binds a model's vision encoder: on spare GPUs, or beside its generators, or on the CPU.

        Also returns the generators' settings, less the part of a GPU that they leave to it.
        """
        replicas, gpus, options = own.vision_encoders, 0.0, dict[str, Any]()
        if capacity.gives_gpu(own) and take_spare_gpus(replicas.max):
            gpus = 1
        elif capacity.gives_gpu(own) and own.tensor_parallel_size == 1 and own.vision_gpu_fraction:
            gpus = round(own.gpu_fraction * own.vision_gpu_fraction, 4)  # Ray's finest share
            own = own.model_copy(update={"gpu_fraction": round(own.gpu_fraction - gpus, 4)})
            options["max_replicas_per_node"] = 1  # two on one GPU would leave a generator no room
        encoders = deployment(
            VisionEncoder,
            drain_seconds,
            attempts,
            name=name_for("VisionEncoder", model),
            actor={"num_gpus": gpus} if gpus else on_front_node,
            max_surge_percent=own.max_surge_percent if gpus else 100,
            **_rpc_options(autoscaling_config(own, replicas, _MAX_CALLS)) | options,
        )
        return encoders.bind(model.vision, model.vision_key, bool(gpus)), own

    def pooling_model(config: PoolingConfig) -> Any:
        """Binds an embedder or a reranker. With no spare GPU it runs on a share of the cores."""
        _, _, replicas, share = settings.pooling[config.task]
        on_gpu = settings.device != "cpu" and bool(
            capacity.gpus if share else take_spare_gpus(replicas.max)
        )
        embedders = deployment(
            Embedder,
            drain_seconds,
            attempts,
            name=STAGES[config.task].title(),
            actor={"num_gpus": share or 1} if on_gpu else on_front_node,
            autoscaling_config=autoscaling_config(settings, replicas, 4),
            max_surge_percent=settings.max_surge_percent if on_gpu else 100,
        )
        models_per_machine = ranks_per_machine + math.ceil(replicas.max / machines)
        gpu_memory = (share or 1) * settings.gpu_memory_utilization if on_gpu else 0
        return embedders.bind(config, gpu_memory, models_per_machine)

    ingresses = settings.ingress_replicas or ReplicaRange(1, max(max_generators, 1))
    tokenizers = ReplicaRange(1, max(max_generators, ingresses.max))
    text_stages = [light_stage(each, tokenizers).bind(models) for each in (Tokenizer, Detokenizer)]
    bound_pooling = [(config, pooling_model(config)) for config in pooling]
    chat = []
    for given, model in zip(per_model, models, strict=True):
        encoder, own = vision_encoder(given, model) if model.vision else (None, given)
        pools = generator_pools(own, model)
        chat.append(ChatDeployments(model, own, text_stages[0], text_stages[1], pools, encoder))
    options = _routing_table_options([each.pools[-1] for each in chat], on_front_node)
    if any(own.update_folders for own in per_model):
        versions = {
            "name": model_versions.ACTOR_NAME,
            "actor_class": model_versions.ModelVersionsActor,
        }
        on_head = {"actor_options": {"num_cpus": 0, "resources": ON_HEAD_NODE}}
        options.setdefault("deployment_actors", []).append(versions | on_head)
    if not any(own.max_surge_percent for own in per_model or [settings]):
        # An old ingress that stayed up would take requests for generators that are gone.
        options |= {"max_surge_percent": 0, "rolling_update_percentage": 1.0}
    router = {"request_router_class": SelectorRouter, "request_router_kwargs": {"is_ingress": True}}
    options["request_router_config"] = {} if USES_HAPROXY else router
    ingress = light_stage(serve.ingress()(Ingress), ingresses, **options)
    application: serve.Application = ingress.bind(
        settings, needed_variables(settings), chat, bound_pooling
    )
    return application


def _rpc_options(scaling: dict[str, Any], report_seconds: float = 60) -> dict[str, Any]:
    """Returns the options of a deployment that is called by RPC, and so reports its own load.

    Serve passes a replica's routing stats on to its callers every `report_seconds`.
    """
    return {
        "autoscaling_config": scaling | {"policy": {"policy_function": by_reported_load}},
        "request_router_config": {
            "request_router_class": SelectorRouter,
            "request_routing_stats_period_s": report_seconds,
        },
    }


def _routing_table_options(pools: list[PoolHandle], placement: dict[str, Any]) -> dict[str, Any]:
    """Returns the options that give a deployment the routing tables for the pools that it calls."""
    sizes = {pool.name: pool.plan.replicas.max for pool in pools if pool.plan.shares_tables}
    if not sizes:
        return {}
    actor = {"name": ACTOR_NAME, "actor_class": RoutingTableActor, "init_args": [sizes]}
    return {"deployment_actors": [actor | {"actor_options": {"num_cpus": 0} | placement}]}


def _placement(settings: Settings, on_gpu: bool) -> dict[str, Any]:
    """Returns a generator's resources, with a placement group bundle for each rank."""
    cpus, ranks = settings.threads or 1, settings.tensor_parallel_size
    gpus = settings.gpu_fraction if on_gpu else 0
    options: dict[str, Any] = {"actor": {"num_cpus": cpus, "num_gpus": gpus}}
    if ranks > 1:
        bundle = {"CPU": cpus} | ({"GPU": 1} if on_gpu else {})
        options |= {"placement_group_bundles": [bundle] * ranks, "placement_group_strategy": "PACK"}
    return options


def _name_suffix(name: str) -> str:
    """Makes a model's name safe for a deployment's name, which Serve also uses in file names."""
    plain = re.sub(r"[^A-Za-z0-9.]+", "-", name)[-60:]
    return plain if plain == name else f"{plain.strip('-')}-{fingerprint.digest(name)[:4]}"
