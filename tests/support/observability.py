"""Readers of events and metrics, and a real Prometheus."""

import contextlib
import http.client
import json
import math
import shutil
import subprocess
import threading
import urllib.parse
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engines import ROOT, eventually
from tests.support.live_server import Process, fetch
from tests.support.waiting import free_port


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


class Watcher:
    """Reads /engine/events in a thread, from its first snapshot on."""

    def __init__(self, url, headers=None):
        request = urllib.request.Request(f"{url}/engine/events", headers=headers or {})
        self._response, self.events, self.ended = urllib.request.urlopen(request), [], False
        self._socket = self._response.fp.raw._sock

    def __enter__(self):
        threading.Thread(target=self._read, daemon=True).start()
        eventually(lambda: self.events, 30)
        return self

    def __exit__(self, *exception):
        with contextlib.suppress(OSError):
            self._socket.shutdown(2)

    def of(self, kind):
        return [event["payload"] for event in self.events[:] if event["type"] == kind]

    def _read(self):
        with contextlib.suppress(OSError, http.client.HTTPException), self._response:
            for line in self._response:
                if line.startswith(b"data: "):
                    self.events.append(json.loads(line[6:]))
        self.ended = True


def generators_after(events):
    """What a reader who follows docs/reference/events.md knows of each generator."""
    known = {}
    for event in events:
        kind, payload = event["type"], event["payload"]
        if kind == "snapshot":
            known = {each["replica"]: each for each in payload["generators"]}
        elif kind == "generator":
            known[payload["replica"]] = payload
        elif kind == "gone":
            known.pop(payload["replica"], None)
        elif kind == "step":
            before = known[payload["replica"]]
            letters, tables = list(before["map"]), {}
            for letter, blocks in payload["changes"].items():
                for block in blocks:
                    letters[block] = letter
            for key in (sequence["id"] for sequence in payload["running"]):
                old = before["tables"].get(key, [0, []])[1]
                first, blocks = payload["tables"].get(key, [len(old), []])
                tables[key] = [0, old[:first] + blocks]
            shared = {key: payload[key] for key in before.keys() & payload.keys()}
            now = {"map": "".join(letters), "tables": tables, "step": event["step"]}
            known[payload["replica"]] = before | shared | now
    return known


class Metrics:
    def __init__(self, url, headers=None):
        status, self.text, _ = fetch(f"{url}/metrics", headers=headers)
        assert status == 200
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        return sum(sample.value for sample in found)

    def counters(self):
        ends = "_total", "_count", "_sum", "_bucket"
        return {
            (s.name, *s.labels.values()): s.value for s in self.samples if s.name.endswith(ends)
        }

    def complaints(self):
        command = ["promtool", "check", "metrics"]
        done = subprocess.run(command, input=self.text, capture_output=True, text=True)
        return (done.stdout + done.stderr).splitlines()


@contextlib.contextmanager
def prometheus(folder, url, key):
    """Scrapes `url`. Gives a function that lists the dashboard's queries which have no number."""
    job = {
        "job_name": "octavo",
        "authorization": {"credentials": key},
        "static_configs": [{"targets": [url.removeprefix("http://")]}],
    }
    (config := folder / "prometheus.yml").write_text(
        json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]})
    )
    address = f"127.0.0.1:{free_port()}"
    flags = {"config.file": config, "storage.tsdb.path": folder, "web.listen-address": address}
    panels = json.loads((ROOT / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) > 15

    def has_data(query):
        query = query.replace("$__rate_interval", "1m").replace("$model", ".+")
        try:
            answer = fetch(f"http://{address}/api/v1/query?query={urllib.parse.quote(query)}")
        except OSError:
            return False
        results = answer[1]["data"]["result"] if answer[0] == 200 else []
        return any(math.isfinite(float(result["value"][1])) for result in results)

    with Process("prometheus", *(f"--{name}={value}" for name, value in flags.items())):
        yield lambda: [query for query in queries if not has_data(query)]
