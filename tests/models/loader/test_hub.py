"""Models arrive whole from a hub, through its real client."""

import os
import subprocess
import sys

import pytest

from tests.support import mock_hub
from tests.support.engines import ROOT

# A process of its own, since the hub's client reads its variables on import.
FETCH = f"""
import dataclasses, sys, huggingface_hub
from octavo.models.loader.source import ModelSource
source = ModelSource({mock_hub.NAME!r})
pinned = source.pinned()
print(*pinned.weight_files())
print(*dataclasses.replace(pinned, download_dir=sys.argv[1]).folder().glob("config.json"))
huggingface_hub.constants.HF_HUB_OFFLINE = True
print(*source.weight_files())
"""


@pytest.mark.parametrize("lists_commits", [True, False])
def test_a_model_arrives_on_two_nodes_and_then_needs_no_hub(tiny, tmp_path, lists_commits):
    with mock_hub.hub(tiny) as server:
        server.lists_commits = lists_commits
        ran = subprocess.run(
            [sys.executable, "-c", FETCH, tmp_path / "second"],
            env=os.environ | server.variables(str(tmp_path / "first")),
            cwd=ROOT,
            capture_output=True,
            text=True,
        )
    assert ran.returncode == 0, ran.stderr
    weights, config, offline = map(tmp_path.joinpath, ran.stdout.splitlines())
    assert weights.read_bytes() == (tiny / "model.safetensors").read_bytes()
    assert config.read_bytes() == (tiny / "config.json").read_bytes()
    assert config.is_relative_to(tmp_path / "second") and offline == weights
    assert server.downloads.count("model.safetensors") == 1
