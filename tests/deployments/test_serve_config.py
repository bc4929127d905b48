"""serve_config.yaml on a cluster from `ray start --head`. Each test deploys over the last."""

import contextlib
import json
import multiprocessing
import os
import secrets
import socket
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import yaml

from benchmarks.waiting import free_port
from tests.deployments.live import (
    BIN,
    Process,
    check_chats_and_streams,
    fetch,
    health,
    read_stats,
)
from tests.support import ROOT, eventually

SHIPPED = ROOT / "serve_config.yaml"
URL = "http://127.0.0.1:8000"


class Cluster:
    def __init__(self, process, address, dashboard):
        self.process, self.address, self.dashboard = process, address, dashboard

    def serve(self, *arguments):
        command = [BIN / "serve", *arguments, "--address", self.dashboard]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def status(self):
        return fetch_with_token(f"{self.dashboard}/api/serve/applications/")["applications"][
            "octavo"
        ]

    def deploy(self, folder, **args):
        config = yaml.safe_load(SHIPPED.read_text())
        config["applications"][0]["args"] |= args
        (folder / "changed.yaml").write_text(
            yaml.dump(config), encoding="utf-8-sig", newline="\r\n"
        )
        self.serve("deploy", folder / "changed.yaml")

    @contextlib.contextmanager
    def watching(self):
        """Gives a function that reads the generator's statistics through a handle."""
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as driver:
            driver.submit(read_stats, self.address).result()
            yield lambda: driver.submit(read_stats, self.address).result()


def fetch_with_token(url):
    return fetch(url, headers={"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"})[1]


@pytest.fixture(scope="module")
def cluster(smol):
    """It has one GPU in name only, so the generator is placed on it and computes on the CPU."""
    port, dashboard = free_port(), free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        options = f"--port {port} --dashboard-port {dashboard} --object-store-memory {100 << 20}"
        command = f"start --head --block --disable-usage-stats --num-cpus 2 --num-gpus 1 {options}"
        with Process(BIN / "ray", *command.split(), env={"PYTHONUNBUFFERED": "1"}) as process:
            process.wait_for("Ray runtime started")
            yield Cluster(process, f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard}")
            process.patience = 0  # `ray start` takes half a minute to stop in good order


def test_serve_deploy_runs_the_shipped_file_and_takes_the_gpu(cluster):
    cluster.serve("deploy", SHIPPED)
    seen = set()
    eventually(lambda: seen.add(health(URL)) or (200, "ok") in seen, 180)
    assert seen - {None} == {(503, "loading"), (200, "ok")}
    check_chats_and_streams(URL)
    configs = {k: v["deployment_config"] for k, v in cluster.status()["deployments"].items()}
    assert all(config["autoscaling_config"] for config in configs.values())
    gpus = {name: config["ray_actor_options"]["num_gpus"] for name, config in configs.items()}
    assert gpus == {"Ingress": 0, "Tokenizer": 0, "Generator": 1, "Detokenizer": 0}
    assert fetch(f"{cluster.dashboard}/api/serve/applications/")[0] == 401

    with cluster.watching() as stats, ThreadPoolExecutor(16) as pool:
        before = stats()
        body = {"prompt": "Count to ten:", "max_tokens": 20}
        statuses = list(pool.map(lambda _: fetch(f"{URL}/v1/completions", body)[0], range(16)))
        after = stats()
    assert statuses == [200] * 16 and after.admitted - before.admitted == 16
    print(f"16 arrivals shared {after.admissions - before.admissions} serve.batch calls")
    assert after.admissions - before.admissions < 16


def test_a_generator_that_cannot_start_is_not_restarted_for_ever(cluster, tmp_path):
    cluster.deploy(tmp_path, num_blocks=10**9)
    eventually(lambda: health(URL) == (503, "failed"), 180)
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
    cluster.deploy(tmp_path, device="cpu", **changes)
    eventually(lambda: cluster.status()["status"] == "RUNNING", 180)
    eventually(lambda: health(URL) == (200, "ok"), 180)

    with cluster.watching() as read:

        def seconds_until(condition):
            start = time.monotonic()
            eventually(lambda: condition(read()))
            return time.monotonic() - start

        for stream in (False, True):
            for prompt in ([5], [6 + stream] * 4000):  # caught in decode, and in prefill
                with connect(prompt=prompt, stream=stream):
                    seconds_until(lambda stats: stats.running == 1)
                    with connect(prompt=[9], stream=stream):
                        seconds_until(lambda stats: stats.waiting == 1)
                    assert seconds_until(lambda stats: (stats.running, stats.waiting) == (1, 0)) < 3
                assert seconds_until(lambda stats: stats.used_blocks == 0) < 3


def test_serve_run_runs_the_shipped_file(cluster):
    cluster.serve("shutdown", "--yes")
    eventually(lambda: health(URL) is None, 60)
    with Process(BIN / "serve", "run", SHIPPED, "--address", cluster.address) as running:
        eventually(lambda: health(URL) == (200, "ok"), 180)
        check_chats_and_streams(URL)
        running.patience = 0


def test_the_file_starts_serve_as_octavo_serve_does(cluster):
    from deployments.app import CONTROLLER_ENV

    options = yaml.safe_load(SHIPPED.read_text())["controller_options"]
    assert options["runtime_env"]["env_vars"] == CONTROLLER_ENV
