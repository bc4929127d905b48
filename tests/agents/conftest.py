import shutil

import pytest

from tests.support.agents import KEY
from tests.support.chat_templates import FAMILIES
from tests.support.engines import edit_config
from tests.support.server import serving


@pytest.fixture(scope="module")
def server(wide, tmp_path_factory):
    """A server that asks for a key, over a small random model with room for an agent's prompt."""
    folder = shutil.copytree(wide, tmp_path_factory.mktemp("long") / "model")
    edit_config(folder, max_position_embeddings=65536)
    options = {"quantization": "none", "dtype": "float32", "num_blocks": 8192}
    with serving(folder, keys=[KEY], **options) as running:
        running.stages.use_template(FAMILIES["hermes"].template)
        yield running
