"""A Ray cluster of several nodes on this machine, which Ray's autoscaler starts and stops.

Each worker has one GPU in name only, and `cpu_generators` has a generator there use the CPU.
"""

import contextlib
import json
import multiprocessing
import os
import secrets
import signal
import subprocess
import sysconfig
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import psutil
import yaml

from octavo.engine.types import EngineStats
from tests.support.waiting import free_port, until

SHIPPED = Path(__file__).parents[2] / "serve_config.yaml"
_HEAD_ID = "f" * 51 + "00000"  # the provider's name for the node that is already there
_PROVIDER = {
    "type": "external",
    "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
    "disable_node_updaters": True,
    "launch_multiple": True,
}
_STORE_BYTES = 512 << 20


class Cluster:
    """A client for a test cluster: deploys through Ray's dashboard, and finds its processes."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.ray_port, self.dashboard_port, self.port = free_port(), free_port(), free_port()
        self.url, self.environment = f"http://127.0.0.1:{self.port}", environment
        self.process: psutil.Process
        self._driver: Pool | None = None

    def deploy(
        self, import_path: str = "tests.support.cpu_generators:build", /, **args: Any
    ) -> None:
        """Sends the shipped file with these `args`, as `serve deploy` does."""
        config = yaml.safe_load(SHIPPED.read_text())
        config["http_options"]["port"] = self.port
        config["applications"][0] |= {"import_path": import_path, "args": args}
        self._ask("api/serve/applications/", "PUT", json.dumps(config).encode())

    def shut_down(self) -> None:
        self._ask("api/serve/applications/", "DELETE")
        self.leave()

    def leave(self) -> None:
        """Ends the process that holds handles. They do not outlive Serve."""
        if self._driver:
            self._driver.terminate()
        self._driver = None

    def live_nodes(self) -> int:
        """Counts the nodes that Ray takes to be alive. It is slow to notice that one was killed."""
        nodes = self._ask("api/v0/nodes")["data"]["result"]["result"]
        return sum(node["state"] == "ALIVE" for node in nodes)

    def status(self) -> dict[str, Any]:
        found: dict[str, Any] = self._ask("api/serve/applications/")["applications"]["octavo"]
        return found

    def settled(self) -> bool:
        """Whether every deployment has all its replicas, and only those. Raises if one failed."""
        status = self.status()
        if status["status"] == "DEPLOY_FAILED":
            raise RuntimeError(json.dumps(status, indent=1).replace("\\n", "\n"))
        return status["status"] == "RUNNING" and all(
            [replica["state"] for replica in each["replicas"]]
            == ["RUNNING"] * each["target_num_replicas"]
            for each in status["deployments"].values()
        )

    def replicas(self, deployment: str) -> dict[str, psutil.Process]:
        """Returns the processes of a deployment's running replicas, by replica id."""
        found = {}
        for replica in self.status()["deployments"].get(deployment, {}).get("replicas", []):
            with contextlib.suppress(psutil.NoSuchProcess):
                if replica["state"] == "RUNNING":
                    found[replica["replica_id"]] = psutil.Process(replica["pid"])
        return dict(sorted(found.items()))

    def stats(self, deployment: str = "Generator") -> dict[str, EngineStats]:
        spawn = multiprocessing.get_context("spawn")
        self._driver = self._driver or spawn.Pool(1, _connect, (self.ray_port, self.environment))
        replicas = list(self.replicas(deployment))
        return self._driver.apply_async(_describe, (deployment, replicas)).get(90)

    def workers(self) -> list[psutil.Process]:
        """The raylet of each node but the head."""
        raylets = self.titled("raylet/raylet")
        return [raylet for raylet in raylets if raylet.ppid() != self.process.pid]

    def titled(self, title: str) -> list[psutil.Process]:
        """Returns the cluster's processes whose title contains `title`."""
        found = []
        for process in self.process.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if title in "".join(process.cmdline()[:1]):
                    found.append(process)
        return found

    def _ask(self, path: str, method: str = "GET", body: bytes | None = None) -> Any:
        headers = {
            "Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}",
            "Content-Type": "application/json",
        }
        url = f"http://127.0.0.1:{self.dashboard_port}/{path}"
        with urllib.request.urlopen(urllib.request.Request(url, body, headers, method=method)) as r:
            return json.load(r) if method == "GET" else None


@contextlib.contextmanager
def cluster(
    workers: int,
    idle_seconds: float = 600,
    gpus: int = 1,
    variables: Mapping[str, str] | None = None,
    head_places: int = 16,
) -> Iterator[Cluster]:
    """Starts a cluster that scales from 0 to `workers` nodes, each with so many `gpus`.

    Every node has the environment `variables`. Front-end processes beyond the head's `head_places`
    get one more node.
    """
    shared = {
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "PYTHONPATH": str(SHIPPED.parent),
    }
    fake = {
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_CLOUD_INSTANCE_ID": _HEAD_ID,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _HEAD_ID,
        "PYTHONUNBUFFERED": "1",
    }
    head = {"octavo_front": head_places, "octavo_gpu_workers": workers * gpus}
    worker = {"CPU": gpus, "GPU": gpus, "object_store_memory": _STORE_BYTES}
    front = {"CPU": 0, "octavo_front": 4, "object_store_memory": _STORE_BYTES}
    config = {
        "cluster_name": "local",
        "max_workers": workers + 1,
        "idle_timeout_minutes": idle_seconds / 60,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0} | head, "node_config": {}},
            "gpu": {"resources": worker, "node_config": {}, "max_workers": workers},
            "front": {"resources": front, "node_config": {}, "max_workers": 1},
        },
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}setup_commands": [] for kind in ("", "head_", "worker_")},
    }
    with tempfile.TemporaryDirectory() as folder:
        made, log = Cluster(os.environ | shared | dict(variables or {})), Path(folder, "log")
        config["provider"] = _PROVIDER | {"gcs_address": f"127.0.0.1:{made.ray_port}"}
        (file := Path(folder, "cluster.yaml")).write_text(yaml.dump(config))
        command = [str(Path(sysconfig.get_path("scripts"), "ray")), "start", "--head", "--block"]
        command += f"--port {made.ray_port} --dashboard-port {made.dashboard_port}".split()
        command += f"--num-cpus 0 --num-gpus 0 --object-store-memory {_STORE_BYTES}".split()
        command += ["--resources", json.dumps(head), "--autoscaling-config", str(file)]
        with log.open("w") as output:
            started = subprocess.Popen(
                command, stdout=output, stderr=output, env={**made.environment, **fake}
            )
        made.process = psutil.Process(started.pid)
        try:
            until(lambda: "Ray runtime started" in log.read_text() or started.poll() is not None)
            if started.poll() is not None:
                raise RuntimeError(f"Ray did not start:\n{log.read_text()}")
            yield made
        finally:
            made.leave()
            kill_tree(made.process)
            started.wait()


def kill_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _connect(port: int, environment: Mapping[str, str]) -> None:
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Ray relays the cluster's warnings to a driver
    os.dup2(2, 1)
    import ray

    ray.init(f"127.0.0.1:{port}", log_to_driver=False)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _describe(deployment: str, replicas: list[str]) -> dict[str, EngineStats]:
    from ray import serve

    from deployments.replica_pool import ReplicaSelector

    handle: Any = serve.get_deployment_handle(deployment, "octavo")
    return {
        name: handle.describe.remote(selector=ReplicaSelector(name)).result()[1]
        for name in replicas
    }
