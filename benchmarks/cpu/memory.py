"""Measures what loading a model adds to the resident memory of a generator replica.

python -m benchmarks.cpu.memory [--model MODEL]
"""

import json
import os
import subprocess
import sys
import urllib.request

from benchmarks.common.arguments import make_parser
from benchmarks.common.servers import OCTAVO, serving
from deployments.local_cluster import RAY_DEFAULTS
from octavo.config.settings import Settings
from tests.support.replica_process import replica_process

# A replica that imports what a generator does, and loads nothing.
_IMPORTS = """
import psutil, ray
from ray import serve

@serve.deployment
class Imports:
    def __init__(self):
        import deployments.generator, octavo.engine.startup.build, octavo.replica.engine_replica

    def __call__(self):
        return psutil.Process().memory_info().rss

ray.init("local", include_dashboard=False, log_to_driver=False)
serve.start(proxy_location="Disabled")
print(serve.run(Imports.bind(), route_prefix=None).remote().result())
"""


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--model", default=Settings().model)
    model = parser.parse_args().model
    baseline = subprocess.run(
        [sys.executable, "-c", _IMPORTS],
        env=RAY_DEFAULTS | os.environ,
        capture_output=True,
        check=True,
    )
    imports = int(baseline.stdout.split()[-1])
    with serving([*OCTAVO, model]) as (url, pid):
        with urllib.request.urlopen(f"{url}/health") as response:
            weights = json.load(response)["runtime"]["weight_bytes"]
        loaded = replica_process(pid, "Generator").memory_info().rss
    for name, size in [("imports", imports), ("after load", loaded), ("weights", weights)]:
        print(f"{name:<12}{size / 2**20:8.1f} MiB")
    print(f"(after load - imports) / weights = {(loaded - imports) / weights:.2f}")


if __name__ == "__main__":
    main()
