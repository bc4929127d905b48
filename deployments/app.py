"""Builds the graph. serve_config.yaml names `build`."""

import logging
import math
import re
from pathlib import Path
from typing import Any

import ray
from ray import serve

from deployments.actors import routing_table
from deployments.autoscaling import by_engine_load
from deployments.detokenizer import Detokenizer
from deployments.embedder import Embedder
from deployments.generator import Generator
from deployments.ingress import Ingress
from deployments.key_policy import needed_variables
from deployments.replica_pool import PoolLink
from deployments.request_router import SeatRouter
from deployments.tokenizer import Tokenizer
from octavo import fingerprint
from octavo.api.middleware.body_limit import LARGEST_BODY
from octavo.config.embedding_model import resolve_embedding
from octavo.config.served_model import ServedModel, resolve
from octavo.config.settings import Settings, read_settings
from octavo.config.types import Range
from octavo.errors import StartupError
from octavo.models.pooling.config import EmbeddingConfig

# For the controller, from which the proxies and replicas inherit it. serve_config.yaml repeats it.
CONTROLLER_ENV = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
    # Or Serve waits for a frozen replica to finish its requests, while it holds its CPUs or GPU.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
}
_REPLICA_ENV = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(8 * LARGEST_BODY),
    "TOKENIZERS_PARALLELISM": "false",
}
# Well above what the generators' queues hold, so that overload meets their 429 and not a wait.
_MAX_CALLS = 8192
# Custom resources. No public call of Ray's lists the node types that are at zero.
GPU_WORKERS, FRONT = "octavo_gpu_workers", "octavo_front"


def build(args: dict[str, Any]) -> serve.Application:
    try:
        settings = read_settings(args)
        if note := settings.note:
            logging.getLogger("ray.serve").warning(note)
        models = [resolve(each) for each in settings.each_model()]
        return assemble(settings, models, resolve_embedding(settings))
    except StartupError as error:
        raise error.with_traceback(None) from None  # `serve status` shows the whole traceback


def stage(target: Any, drain_seconds: float, attempts: int, **options: Any) -> Any:
    """A replica that fails to start `attempts` times fails the deployment."""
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
    embedding: EmbeddingConfig | None,
    attempts: int = 3,
    progress_file: Path | None = None,
) -> serve.Application:
    each, resources = settings.each_model(), ray.cluster_resources()
    drain = max(own.request_timeout_s for own in each)
    front = {"resources": {FRONT: 1}} if FRONT in resources else {}
    generators = sum(plan.replicas.most for own in each for plan in own.pools)
    machines = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    sharing = math.ceil(sum(own.most_ranks for own in each) / max(machines, 1))

    def tables(links: list[PoolLink]) -> dict[str, Any]:
        """The options of a deployment that routes to these pools."""
        pools = {link.name: link.plan.replicas.most for link in links if link.plan.shares_tables}
        actor = {
            "name": routing_table.NAME,
            "actor_class": routing_table.Directory,
            "init_args": [pools],
        }
        return (
            {"deployment_actors": [actor | {"actor_options": {"num_cpus": 0} | front}]}
            if pools
            else {}
        )

    def light(target: Any, replicas: Range, calls: float, **options: Any) -> Any:
        scaling = _scaling(settings, replicas, calls)
        options = {"autoscaling_config": scaling, "max_surge_percent": 100} | options
        return stage(target, drain, attempts, **{"actor": front} | options)

    def pools_of(own: Settings, model: ServedModel) -> list[PoolLink]:
        on_gpu = own.device == "cuda" or (
            own.device == "auto" and (resources.get("GPU", 0) >= 1 or GPU_WORKERS in resources)
        )
        config = own.engine_config(
            source=model.source,
            lora_modules=model.adapters,
            draft_model=model.draft,
            device="cuda" if on_gpu else "cpu",
            replicas_per_machine=sharing,
        )
        fair_requests = min(own.max_num_seqs, 128 if on_gpu else 16)
        links: list[PoolLink] = []
        for plan in own.pools:
            # A redeploy that adds a pool or a model keeps the name that the ingresses call.
            name = "Prefill" if plan.role == "prefill" else "Generator"
            name += "" if own is each[0] else f"-{_tag(model.name)}"
            scaling = _scaling(own, plan.replicas, fair_requests)
            deployment = stage(
                Generator,
                own.request_timeout_s,
                attempts,
                name=name,
                autoscaling_config=scaling | {"policy": {"policy_function": by_engine_load}},
                max_surge_percent=own.max_surge_percent,
                request_router_config={
                    "request_router_class": SeatRouter,
                    "request_router_kwargs": {"pool": name},
                    "request_routing_stats_period_s": 2 if plan.replicas.most > 1 else 60,
                },
                **_placement(own, on_gpu) | tables(links),
            )
            prefill = links[0] if links else None
            arguments = config, own, model.vocabulary, fair_requests, progress_file, prefill
            links.append(PoolLink(name, plan, deployment.bind(*arguments)))
        return links

    def embedder(config: EmbeddingConfig) -> Any:
        """On a CPU it reserves no core, as the light stages don't, and uses its share of them."""
        replicas = settings.embedding_replicas or Range(1, 1)
        on_gpu = settings.device != "cpu" and _spare_gpus(each, resources) >= replicas.most
        gpu = {"actor": {"num_gpus": 1}, "max_surge_percent": settings.max_surge_percent}
        neighbours = sharing + math.ceil(replicas.most / max(machines, 1))
        return light(Embedder, replicas, 4, **gpu if on_gpu else {}).bind(
            config, on_gpu, neighbours
        )

    served = [(model, own, pools_of(own, model)) for own, model in zip(each, models, strict=True)]
    ingresses = settings.ingress_replicas or Range(1, generators)
    text = Range(1, max(generators, ingresses.most))
    streams = max(24, 104 - 4 * generators)  # each generator's carrier costs what four streams do
    routed = tables([pools[-1] for _, _, pools in served])
    if not any(own.max_surge_percent for own in each):
        # An old ingress that stayed up would take requests for generators that are gone.
        routed |= {"max_surge_percent": 0, "rolling_update_percentage": 1.0}
    application: serve.Application = light(
        serve.ingress()(Ingress), ingresses, streams, **routed
    ).bind(
        settings,
        needed_variables(settings),
        served,
        light(Tokenizer, text, 8).bind(models),
        light(Detokenizer, text, 2).bind([model.source for model in models]),
        embedding and (embedding, embedder(embedding)),
    )
    return application


def _spare_gpus(each: list[Settings], resources: dict[str, float]) -> float:
    """Those that no generator will ever ask for. Nodes that come and go have none."""
    wanted = sum(own.most_ranks for own in each if own.device != "cpu")
    return 0 if GPU_WORKERS in resources else resources.get("GPU", 0) - wanted


def _scaling(settings: Settings, replicas: Range, target: float) -> dict[str, Any]:
    window = min(max(settings.upscale_delay_s, 1.5), 30)
    return {
        "min_replicas": replicas.least,
        "max_replicas": replicas.most,
        "target_ongoing_requests": target,
        "upscale_delay_s": settings.upscale_delay_s,
        "downscale_delay_s": settings.downscale_delay_s,
        "look_back_period_s": window,
        "metrics_interval_s": window / 3,
    }


def _placement(settings: Settings, on_gpu: bool) -> dict[str, Any]:
    cpus, ranks = settings.threads or 1, settings.tensor_parallel_size
    options: dict[str, Any] = {"actor": {"num_cpus": cpus, "num_gpus": int(on_gpu)}}
    if ranks > 1:
        bundle = {"CPU": cpus} | ({"GPU": 1} if on_gpu else {})
        options |= {"placement_group_bundles": [bundle] * ranks, "placement_group_strategy": "PACK"}
    return options


def _tag(name: str) -> str:
    """For a deployment's name, which also names files."""
    plain = re.sub(r"[^A-Za-z0-9.]+", "-", name)[-60:]
    return plain if plain == name else f"{plain.strip('-')}-{fingerprint.digest(name)[:4]}"
