"""Builds the graph. serve_config.yaml names `build`."""

import math
from pathlib import Path
from typing import Any

import ray
from ray import serve

from deployments.autoscaling import by_engine_load
from deployments.detokenizer import Detokenizer
from deployments.generator import Generator
from deployments.ingress import Ingress
from deployments.tokenizer import Tokenizer
from octavo.api.guards import LARGEST_BODY
from octavo.errors import StartupError
from octavo.served import ServedModel, resolve
from octavo.settings import Settings, read_settings

# For the controller, from which the proxies and replicas inherit it. serve_config.yaml repeats it.
CONTROLLER_ENV = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.5",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "5000",
}
_REPLICA_ENV = {
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(8 * LARGEST_BODY),
    "TOKENIZERS_PARALLELISM": "false",
}
# Well above what the generators' queues hold, so that overload meets their 429 and not a wait.
_MOST_CALLS = 8192
_DRAIN_SECONDS = 300


def build(args: dict[str, Any]) -> serve.Application:
    try:
        settings = read_settings(args)
        return assemble(settings, resolve(settings))
    except StartupError as error:
        raise error.with_traceback(None) from None  # `serve status` shows the whole traceback


def assemble(
    settings: Settings, model: ServedModel, attempts: int = 3, progress_file: Path | None = None
) -> serve.Application:
    """A replica that fails to start `attempts` times fails the deployment."""

    def stage(target: Any, scaling: dict[str, Any], num_cpus: float = 0, num_gpus: int = 0) -> Any:
        return serve.deployment(
            target,
            autoscaling_config=scaling,
            max_ongoing_requests=_MOST_CALLS,
            max_constructor_retry_count=attempts,
            graceful_shutdown_timeout_s=_DRAIN_SECONDS,
            health_check_period_s=5,
            logging_config={"log_level": "WARNING", "enable_access_log": False},
            ray_actor_options={
                "num_cpus": num_cpus,
                "num_gpus": num_gpus,
                "runtime_env": {"env_vars": _REPLICA_ENV},
            },
        )

    def light(target_requests: int) -> dict[str, Any]:
        return {
            "min_replicas": 1,
            "max_replicas": settings.most_replicas,
            "target_ongoing_requests": target_requests,
        }

    on_gpu = settings.device == "cuda" or (
        settings.device == "auto" and ray.cluster_resources().get("GPU", 0) >= 1
    )
    machines = sum(node["Alive"] and "CPU" in node["Resources"] for node in ray.nodes())
    config = settings.engine_config(
        source=model.source,
        device=settings.device if on_gpu else "cpu",
        replicas_per_machine=math.ceil(settings.most_replicas / max(machines, 1)),
    )
    generator_scaling = {
        "min_replicas": settings.min_replicas,
        "max_replicas": settings.most_replicas,
        "target_ongoing_requests": min(settings.max_num_seqs, 128 if on_gpu else 16),
        "policy": {"policy_function": by_engine_load},
    }
    generator = stage(Generator, generator_scaling, settings.threads or 1, int(on_gpu))
    application: serve.Application = stage(serve.ingress()(Ingress), light(256)).bind(
        model,
        settings,
        stage(Tokenizer, light(8)).bind(model),
        generator.bind(config, settings, progress_file),
        stage(Detokenizer, light(2)).bind(model),
    )
    return application
