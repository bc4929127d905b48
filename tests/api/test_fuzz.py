"""Fuzzes every route with schemathesis, from the server's own OpenAPI document."""

import re
import subprocess

from tests.support.live_server import BIN, fetch
from tests.support.server import MINILM, serving


def test_no_request_gets_a_5xx_and_the_server_answers_afterwards(wide, tmp_path):
    options = "--checks not_a_server_error --phases fuzzing --max-examples 12 --seed 1"
    options += " --suppress-health-check all --generation-database none --no-color"
    options += " --exclude-path /engine/events"  # which never ends
    with serving(wide, max_tokens_limit=2, embedding_model=MINILM) as rig:
        command = [BIN / "schemathesis", "run", f"{rig.url}/openapi.json", *options.split()]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stdout
        assert re.search(r"Tested: 28\b", done.stdout) and rig.stages.decodes > 10
        assert fetch(f"{rig.url}/v1/completions", {"prompt": "a"})[0] == 200
