"""`octavo serve`: checks the settings, downloads the model, and serves it on a local Ray."""

import contextlib
import signal
import sys
from typing import Any

from octavo.cli import options, startup
from octavo.cli.terminal import progress_bar, warn
from octavo.config.flags import with_setting_flags
from octavo.config.settings import Settings, read_settings
from octavo.engine.config import KERNEL_REQUIREMENTS
from octavo.observability.files import prepare, prepare_recording
from octavo.observability.tracing import chosen_exporter

_USES = {"embed": "embeddings", "rerank": "reranking"}


@with_setting_flags(*Settings.model_fields)
def serve(
    name: options.ModelArgument = None,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8000,
    api_key: options.ServerKey = None,
    **flags: Any,
) -> None:
    """Serve a model to OpenAI clients, on a local Ray instance."""
    from deployments import local_cluster
    from octavo.cli.preflight import check_model, require_room
    from octavo.config.served_model import resolve_pooling, resolve_task
    from octavo.models.lora.config import adapter_weights

    # Ctrl-C ends the process at once: there is nothing to clean up yet, and Python's own handler
    # would wait for a download's threads.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if api_key is not None:
        startup.restart_with_key_in_environment(api_key, flags["api_key_file"])

    # Find every mistake that can be found before Ray starts.
    settings = read_settings(startup.given_flags(flags, name))
    if note := settings.note:
        print(note, file=sys.stderr)
    settings = startup.settings_for_address(host, port, settings)
    if settings.record:
        prepare_recording(settings.record)
    if settings.request_log:
        prepare(settings.request_log, "request_log")
    chosen_exporter()  # so that any warning is seen here, and not only in an ingress's log
    settings = resolve_task(settings)
    checked = [check_model(each) for each in settings.each_model()]
    for each in checked:
        require_room(each)
    models = [each.served for each in checked]

    # Download here, where the user sees the progress, and not in the replicas.
    for config in (pooling := resolve_pooling(settings)):
        config.weight_files(progress=True)
    for model in models:
        for adapter, source in model.adapters.items():
            adapter_weights(adapter, source, progress=True)
        for source in filter(None, (model.source, model.draft)):
            source.weight_files(progress=True)

    with contextlib.ExitStack() as stack:  # the server outlives the progress bar
        with progress_bar("Starting Ray", "Loading weights", "tensors") as progress:
            graph = local_cluster.serving(settings, models, pooling, host, port, progress)
            running = stack.enter_context(graph)
        url = startup.local_url(host, port)
        report = startup.wait_until_healthy(url, running.logs)
        names = [name for model in models for name in (model.name, *model.adapters)]
        served = [f"{', '.join(names)} ({_describe(report['runtime'])})"] if names else []
        served += [f"{config.name} for {_USES[config.task]}" for config in pooling]
        print(f"octavo is ready at {url}/v1 with {', and '.join(served)}", flush=True)
        running.wait()


def _describe(runtime: Any) -> str:
    """Says how the first chat model runs. `runtime` is from `/health`."""
    how = "no generator until the first request"
    if runtime:
        how = f"{runtime['device']}, {runtime['backend']} backend, "
        if runtime["backend"] == "native":
            how += f"{runtime['kernels']} kernels, "
        if not runtime["optimized"]:
            warn(f"running on the slow reference ops. {KERNEL_REQUIREMENTS[runtime['device']]}")
        how += f"quantization {runtime['quantization']}"
    return how
