"""What loading a model adds to the resident memory of a live generator replica.

python -m benchmarks.memory [--model MODEL]
"""

import argparse
import json
import subprocess
import sys
import urllib.request

import psutil

from benchmarks.servers import OCTAVO, serving
from octavo.settings import Settings

# Everything that a generator imports. The replica also pays for being a Ray worker, and that is
# counted against it.
_IMPORTS = """
import psutil, ray.serve._private.replica
import deployments.generator, octavo.engine.loader, octavo.engine.loop, octavo_kernels.cpu
import huggingface_hub._snapshot_download
print(psutil.Process().memory_info().rss)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Settings().model)
    model = parser.parse_args().model
    imports = int(subprocess.check_output([sys.executable, "-c", _IMPORTS]))
    with serving([*OCTAVO, model]) as (url, pid):
        with urllib.request.urlopen(f"{url}/health") as response:
            weights = json.load(response)["runtime"]["weight_bytes"]
        processes = psutil.Process(pid).children(recursive=True)
        (generator,) = (p for p in processes if "".join(p.cmdline()).endswith(":Generator"))
        loaded = generator.memory_info().rss
    for name, size in [("imports", imports), ("after load", loaded), ("weights", weights)]:
        print(f"{name:<12}{size / 2**20:8.1f} MiB")
    print(f"(after load - imports) / weights = {(loaded - imports) / weights:.2f}")


if __name__ == "__main__":
    main()
