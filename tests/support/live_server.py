"""Starts real servers, and checks what every one of them must do."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sysconfig
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import openai
import psutil

from tests.support.engines import eventually

BIN = Path(sysconfig.get_path("scripts"))
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PATIENCE = 300  # seconds for replicas or nodes to start, with room for a node that needs two tries
# What Ray would spend on logs, metrics and spare workers that no test of a cluster reads or uses.
FRUGAL = {
    "RAY_LOG_MONITOR_MANY_FILES_THRESHOLD": "0",
    "LOG_NAME_UPDATE_INTERVAL_S": "3600",
    "REPORTER_UPDATE_INTERVAL_MS": "3600000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


class Process:
    """Runs a command, keeps its output, and ends all its descendants on exit."""

    patience = 30  # seconds, after Ctrl-C

    def __init__(self, *command, env=None, cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        family = self.family()
        self.interrupt()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        print(self.output)
        self._log.close()

    @property
    def output(self):
        return Path(self._log.name).read_text()

    @property
    def logs(self):
        """Every file that Ray has written for `octavo serve`."""
        session = Path(re.search("Logs are in (.*)", self.output)[1]).parent
        return "".join(f.read_text(errors="replace") for f in session.rglob("*") if f.is_file())

    def wait_for(self, text):
        eventually(lambda: text in self.output or self.popen.poll() is not None, PATIENCE)
        assert text in self.output

    def family(self):
        if self.popen.poll() is not None:
            return []
        root = psutil.Process(self.popen.pid)
        return [root, *root.children(recursive=True)]

    def replicas(self, name):
        return [p for p in self.family() if title(p).endswith(f":{name}")]

    def interrupt(self):
        """Sends SIGINT to the process group as Ctrl-C does, and returns the exit status."""
        if self.popen.poll() is None:
            os.killpg(self.popen.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.popen.wait(self.patience)


@contextlib.contextmanager
def shared_server(start):
    """Gives a function that returns a running server, for tests that share one.

    `start` is a context manager that gives a `Process`. It is entered again whenever a test has
    stopped the server, so the tests may run in any order.
    """
    with contextlib.ExitStack() as stack:
        process = None

        def running():
            nonlocal process
            if process is None or process.popen.poll() is not None:
                stack.close()
                process = stack.enter_context(start())
            return process

        yield running


def title(process):
    try:
        return "".join(process.cmdline()[:1]).strip()
    except psutil.Error:
        return ""


def fetch(url, body=None, headers=None, method=None):
    """Returns the status, the JSON or else the text, and the headers.

    Like `curl -d`, it sends a body with the content type of a form.
    """
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    request = urllib.request.Request(url, data, headers or {}, method=method)
    try:
        response = urllib.request.urlopen(request, timeout=200)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        content = response.read().decode()
    if response.headers.get_content_type() == "application/json":
        content = json.loads(content)
    return response.status, content, response.headers


def events_of(stream):
    *events, done, _ = stream.split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events if event[0] != ":"]


def health(url):
    try:
        status, report, _ = fetch(f"{url}/health")
    except OSError:
        return None
    return (status, report["status"]) if isinstance(report, dict) else None


def client_of(url, key="unused"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=200)


def check_chats_and_streams(url, key="unused"):
    client = client_of(url, key)
    model, *_ = client.models.list()
    asked = {"model": model.id, "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    text = client.chat.completions.create(**asked).choices[0].message.content
    assert "Paris" in text
    chunks = list(client.chat.completions.create(**asked, stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert len(chunks) > 2
