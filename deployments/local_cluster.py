"""Starts a private Ray on this machine and runs an application, for `octavo serve` and `route`.

Ray is imported inside the functions, because it reads `RAY_DEFAULTS` as it is imported.
"""

import contextlib
import logging
import os
import queue
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from octavo import machine
from octavo.config.capacity import Capacity
from octavo.config.served_model import PoolingConfig, ServedModel
from octavo.config.settings import Settings
from octavo.errors import StartupError

if TYPE_CHECKING:
    from octavo.api.sglang_proxy import Workers

# Ray reads these as it is imported. The user's own values win.
RAY_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this binds Ray to loopback
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # otherwise each worker builds a second environment
    "RAY_SERVE_LOG_TO_STDERR": "0",
    # These feed a dashboard, a driver's console and other nodes. Here there are none of those, and
    # each wake-up takes a core from the kernels.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "3600",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
_MAX_TEMP_PATH = 30  # Ray adds about 70 characters, and a socket's path may have 103
_APPLICATION = "octavo"
_DRAIN_SLACK_SECONDS = 5
_SMALL_STORE_BYTES = 100 << 20
_PATH_VARIABLES = "HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH", "XDG_CACHE_HOME"


class Running:
    """An application that is up. Once this exists, SIGTERM makes `wait` drain it and return."""

    def __init__(self, logs: Path, ingress: str, grace_seconds: float) -> None:
        self.logs, self._ingress, self._grace_seconds = logs, ingress, grace_seconds
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe in a signal handler
        signal.signal(signal.SIGTERM, lambda number, _: self._signals.put(number))

    def wait(self) -> None:
        """Serves until SIGTERM, and then until the open requests have ended. Ctrl-C exits now."""
        from ray import serve

        self._signals.get()
        print(f"Finishing open requests, for up to {self._grace_seconds:g} s", file=sys.stderr)
        handle = serve.get_deployment_handle(self._ingress, _APPLICATION)
        try:
            counts = handle.broadcast("drain", self._grace_seconds).results(
                timeout_s=self._grace_seconds + _DRAIN_SLACK_SECONDS, return_exceptions=True
            )
        except TimeoutError:
            print("An ingress did not answer, so its requests are cut off", file=sys.stderr)
            return
        if any(counts):
            time.sleep(1)  # the last bytes are still on their way through Serve's proxy


@contextlib.contextmanager
def serving(
    settings: Settings,
    models: list[ServedModel],
    pooling: list[PoolingConfig],
    host: str,
    port: int,
    progress: Callable[[int, int], None],
) -> Iterator[Running]:
    """Runs the model server, and yields once every deployment is up.

    `progress` is called with the work done and the total while weights load.
    """
    per_model = settings.each_model()
    transfers_kv = any(len(own.pools) > 1 for own in per_model)  # through the object store
    # The CPUs can be checked before Ray starts. Only Ray counts the GPUs.
    Capacity(sys.maxsize, machine.usable_threads(), 1).require(settings, per_model)
    with _own_ray(None if transfers_kv else _SMALL_STORE_BYTES) as logs:
        from deployments.app import assemble, cluster_capacity

        cluster_capacity().require(settings, per_model)
        with tempfile.TemporaryDirectory() as folder:
            progress_file = Path(folder, "progress")
            application = assemble(settings, models, pooling, 1, progress_file)
            for _ in _deploy(application, host, port):
                with contextlib.suppress(OSError, ValueError):  # not there, or half written
                    done, total = map(int, progress_file.read_text().split())
                    progress(done, total)
        yield Running(logs, "Ingress", settings.shutdown_grace_s)


@contextlib.contextmanager
def routing(workers: "Workers", settings: Settings, host: str, port: int) -> Iterator[Running]:
    """Runs the proxy in front of SGLang workers, and yields once it is up."""
    with _own_ray(_SMALL_STORE_BYTES) as logs:
        from deployments.sglang_proxy import assemble

        list(_deploy(assemble(workers, settings), host, port))
        yield Running(logs, "Router", settings.shutdown_grace_s)


@contextlib.contextmanager
def _own_ray(object_store_bytes: int | None) -> Iterator[Path]:
    """Runs a new local Ray and yields its log folder. No process outlives it, even on Ctrl-C."""
    for name, value in RAY_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if len(tempfile.gettempdir()) > _MAX_TEMP_PATH:
        os.environ.setdefault("RAY_TMPDIR", "/tmp")
    import ray

    # Ray's workers import from the working directory first, where anything may lie.
    for name in _PATH_VARIABLES:
        if os.environ.get(name):
            os.environ[name] = str(Path(os.environ[name]).expanduser().absolute())
    os.chdir("/")
    try:
        _on_signals(lambda *_: sys.exit(0))
        # systemd sends SIGTERM to every process of a service. Ray's processes inherit this mask,
        # and so keep working while the open requests finish.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        context: Any = ray.init(
            "local",
            num_cpus=machine.usable_threads(),  # Ray would round a container's half core to 0
            num_gpus=0 if sys.platform == "darwin" else None,
            include_dashboard=False,
            object_store_memory=object_store_bytes,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        _on_signals(lambda *_: sys.exit(0))  # Ray has installed its own handlers
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        yield Path(context["session_dir"], "logs")
    finally:
        _on_signals(signal.SIG_IGN)  # a second Ctrl-C must not cut the clean-up short
        started = psutil.Process().children(recursive=True)
        for process in started:  # they would not hear the SIGTERM of `ray.shutdown`
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        ray.shutdown()
        psutil.wait_procs(started, timeout=3)


def _on_signals(handler: Any) -> None:
    """Sets the handler of the signals that end the server. Under nohup, SIGHUP stays ignored."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
            signal.signal(number, handler)


def _deploy(application: Any, host: str, port: int) -> Iterator[None]:
    """Starts Serve and deploys the application. Yields repeatedly until it is running."""
    from ray import serve

    from deployments.app import CONTROLLER_ENV

    logging.getLogger("ray.serve").disabled = True
    serve.start(
        proxy_location="HeadOnly",
        http_options={"host": host, "port": port},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
        controller_options={"runtime_env": {"env_vars": CONTROLLER_ENV}},
    )
    serve.run_many(
        [serve.RunTarget(application, _APPLICATION)], wait_for_applications_running=False
    )
    while not _is_up(serve.status().applications[_APPLICATION]):
        yield
        time.sleep(0.2)


def _is_up(application: Any) -> bool:
    """Reads Serve's status of the application. Raises `StartupError` if it has failed."""
    for name, deployment in application.deployments.items():
        if deployment.status == "DEPLOY_FAILED":
            raise StartupError(_failure_message(name, deployment.message))
    if application.status == "DEPLOY_FAILED":
        raise StartupError(_failure_message("application", application.message))
    return bool(application.status == "RUNNING")


def _failure_message(name: str, traceback: str) -> str:
    """Cuts the traceback of a failed start down to one line."""
    if ours := re.findall(r"StartupError: (.*)", traceback):
        return str(ours[-1])
    return f"the {name} failed to start: {traceback.strip().splitlines()[-1]}"
