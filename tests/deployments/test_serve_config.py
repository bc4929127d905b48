"""serve_config.yaml on a cluster from `ray start --head`.

The tests share the cluster. Each says through a fixture what must be deployed before it starts, and
the fixture deploys that only if it is not there already.
"""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from tests.support.cluster import SHIPPED, Cluster
from tests.support.engines import eventually
from tests.support.live_server import (
    BIN,
    FRUGAL,
    PATIENCE,
    Process,
    check_chats_and_streams,
    fetch,
    health,
)
from tests.support.observability import Watcher

URL = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def head(smol):
    own = {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    made = Cluster(os.environ | FRUGAL | own | {"PYTHONUNBUFFERED": "1"})
    command = "start --head --block --disable-usage-stats --num-cpus 2 --num-gpus 0"
    command += f" --port {made.ray_port} --dashboard-port {made.dashboard_port}"
    command += f" --object-store-memory {100 << 20}"
    front = "--resources", '{"octavo_front": 8}'
    with Process(BIN / "ray", *command.split(), *front, env=made.environment) as process:
        process.wait_for("Ray runtime started")
        yield made
        made.leave()
        process.patience = 0  # `ray start` takes half a minute to stop in good order


@pytest.fixture
def cluster(head):
    """The cluster, with whatever is deployed on it, and with no node but the head."""
    eventually(lambda: head.live_nodes() == 1, PATIENCE)
    return head


@pytest.fixture
def no_serve(cluster):
    stop_serve(cluster)


@pytest.fixture
def any_application(cluster):
    if health(URL) != (200, "ok"):
        run_shipped_file(cluster)


@pytest.fixture
def shipped_application(cluster):
    args = yaml.safe_load(SHIPPED.read_text())["applications"][0]["args"]
    if health(URL) != (200, "ok") or cluster.status()["deployed_app_config"]["args"] != args:
        run_shipped_file(cluster)


def stop_serve(cluster):
    cluster.shut_down()
    eventually(lambda: health(URL) is None, PATIENCE)


def run_shipped_file(cluster):
    """Starts Serve afresh with `serve run`. Returns every answer that /health gave on the way."""
    stop_serve(cluster)
    command = "run", SHIPPED, "--non-blocking", "--address", f"127.0.0.1:{cluster.ray_port}"
    with Process(BIN / "serve", *command, env=cluster.environment) as running:
        seen = set()
        eventually(lambda: seen.add(health(URL)) or (200, "ok") in seen, PATIENCE)
        assert running.popen.wait(60) == 0
    return seen


def serve_deploy(cluster, file):
    command = [BIN / "serve", "deploy", file, "-a", f"http://127.0.0.1:{cluster.dashboard_port}"]
    subprocess.run(command, env=cluster.environment, check=True)


def changed(folder, host="127.0.0.1", **args):
    """The shipped file, as a Windows editor saves it."""
    config = yaml.safe_load(SHIPPED.read_text())
    config["applications"][0]["args"] |= args
    config["http_options"]["host"] = host
    (folder / "changed.yaml").write_text(yaml.dump(config), encoding="utf-8-sig", newline="\r\n")
    return folder / "changed.yaml"


def stats_of(cluster):
    (stats,) = cluster.stats().values()
    return stats


def test_serve_run_runs_the_shipped_file(cluster):
    seen = run_shipped_file(cluster)
    assert seen - {None} == {(503, "loading"), (200, "ok")}
    assert "models" not in fetch(f"{URL}/health")[1]
    check_chats_and_streams(URL)


def test_serve_deploy_makes_the_same_of_it(cluster, shipped_application):
    before, then = cluster.replicas("Generator"), cluster.status()["last_deployed_time_s"]
    serve_deploy(cluster, SHIPPED)
    eventually(
        lambda: cluster.status()["last_deployed_time_s"] > then and cluster.settled(), PATIENCE
    )
    assert cluster.replicas("Generator") == before
    configs = {k: v["deployment_config"] for k, v in cluster.status()["deployments"].items()}
    assert all(config["autoscaling_config"] for config in configs.values())
    gpus = {name: config["ray_actor_options"]["num_gpus"] for name, config in configs.items()}
    assert gpus == {"Ingress": 0, "Tokenizer": 0, "Generator": 0, "Detokenizer": 0}
    assert fetch(f"http://127.0.0.1:{cluster.dashboard_port}/api/serve/applications/")[0] == 401

    with ThreadPoolExecutor(16) as pool:
        before = stats_of(cluster)
        body = {"prompt": "Count to ten:", "max_tokens": 20}
        statuses = list(pool.map(lambda _: fetch(f"{URL}/v1/completions", body)[0], range(16)))
        after = stats_of(cluster)
    assert statuses == [200] * 16 and after.admitted - before.admitted == 16
    print(f"16 arrivals shared {after.admissions - before.admissions} serve.batch calls")
    assert after.admissions - before.admissions < 16


@pytest.mark.slow
def test_a_generator_that_cannot_start_is_not_restarted_for_ever(
    cluster, any_application, tmp_path
):
    with Watcher(URL) as watcher:  # or the old ingress would wait for it
        serve_deploy(cluster, changed(tmp_path, num_blocks=10**9))
        eventually(lambda: watcher.ended, PATIENCE)
    eventually(lambda: health(URL) == (503, "failed"), PATIENCE)
    generator = cluster.status()["deployments"]["Generator"]
    assert generator["status"] == "DEPLOY_FAILED" and "num_blocks" in generator["message"]
    status, answer, _ = fetch(f"{URL}/v1/completions", {"prompt": "Hello"})
    assert status == 503, answer
    time.sleep(5)
    assert not cluster.status()["deployments"]["Generator"]["replicas"]


def connect(**body):
    content = json.dumps({"max_tokens": 4000, "ignore_eos": True} | body).encode()
    connection = socket.create_connection(("127.0.0.1", 8000))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(content)}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def test_a_client_that_leaves_frees_its_blocks(cluster, tmp_path):
    changes = {"max-num-seqs": "1", "max_num_batched_tokens": 64, "disable_prefix_caching": "no"}
    serve_deploy(cluster, changed(tmp_path, device="cpu", warmup_batches=[], **changes))
    eventually(lambda: cluster.status()["status"] == "RUNNING", PATIENCE)
    eventually(lambda: health(URL) == (200, "ok"), PATIENCE)

    def seconds_until(condition):
        start = time.monotonic()
        eventually(lambda: condition(stats_of(cluster)))
        return time.monotonic() - start

    for stream in (False, True):
        for prompt in ([5], [6 + stream] * 4000):  # caught in decode, and in prefill
            with connect(prompt=prompt, stream=stream):
                seconds_until(lambda stats: stats.running == 1)
                with connect(prompt=[9], stream=stream):
                    seconds_until(lambda stats: stats.waiting == 1)
                assert seconds_until(lambda stats: (stats.running, stats.waiting) == (1, 0)) < 3
            assert seconds_until(lambda stats: stats.used_blocks == 0) < 3


def test_a_watcher_does_not_hold_up_a_shutdown(cluster, any_application):
    with Watcher(URL) as watcher, ThreadPoolExecutor(1) as pool:
        ingress = cluster.replicas("Ingress").values()
        pool.submit(cluster.shut_down)
        eventually(lambda: watcher.ended and not any(p.is_running() for p in ingress), 60)


def failure(cluster, deployment=None):
    """Why the application, or one of its deployments, has failed to deploy."""

    def message():
        status = cluster.status()
        status = status["deployments"].get(deployment, {}) if deployment else status
        return status.get("status") == "DEPLOY_FAILED" and status["message"]

    return eventually(message, PATIENCE)


def test_serving_the_network_takes_a_key_even_after_a_redeploy_to_loopback(
    cluster, no_serve, tmp_path
):
    """Ray keeps the host that Serve started with."""
    for host, seed in [("0.0.0.0", 1), ("127.0.0.1", 2)]:
        serve_deploy(cluster, changed(tmp_path, host, seed=seed))
        assert "anyone who reaches 0.0.0.0" in failure(cluster)
        assert not cluster.status()["deployments"]
    cluster.shut_down()


# `ray start --address` refuses to join a Ray that is bound to loopback.
JOIN = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

sizes = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 100 << 20}
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
node = Node(RayParams(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", **sizes | ports))
print("joined")
signal.pause()
"""


@pytest.mark.slow
def test_a_node_without_the_key_or_with_an_unusable_gpu_does_not_serve(cluster, no_serve, tmp_path):
    """The key is on the node that joins, and the ingress is on the head."""
    env = cluster.environment | {"OCTAVO_API_KEY": "key", "CUDA_VISIBLE_DEVICES": "99"}
    with Process(sys.executable, "-c", JOIN, f"127.0.0.1:{cluster.ray_port}", env=env) as node:
        node.patience = 0
        node.wait_for("joined")
        serve_deploy(cluster, changed(tmp_path))
        assert "needs an API key" in failure(cluster, "Ingress")
        assert "cannot use one" in failure(cluster, "Generator")


def test_the_file_starts_serve_as_octavo_serve_does():
    from deployments.app import CONTROLLER_ENV

    options = yaml.safe_load(SHIPPED.read_text())["controller_options"]
    assert options["runtime_env"]["env_vars"] == CONTROLLER_ENV
