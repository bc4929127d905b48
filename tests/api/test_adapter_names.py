"""How a request names a LoRA adapter, and how that name travels."""

import openai
import pytest

from octavo.config.flags import join_adapters
from octavo.config.settings import read_settings
from octavo.engine.sampling_params import SamplingParams
from octavo.engine.types import Request
from octavo.routing.routing_table import prefix_hashes, routing_bytes
from tests.support.live_server import fetch
from tests.support.server import MINILM, save_adapter, serving

TALK = {"messages": [{"role": "user", "content": "Hi"}]}
BODIES = {
    "/v1/chat/completions": TALK,
    "/v1/completions": {"prompt": "a"},
    "/v1/responses": {"input": "a"},
    "/v1/messages": TALK | {"max_tokens": 2},
    "/chat": TALK,
    "/chat/stream": TALK,
    "/generate": {"text": "a"},
}


@pytest.fixture(scope="module")
def tuned(wide, tmp_path_factory):
    adapters = dict.fromkeys(["sql", "org/poet"], save_adapter(tmp_path_factory.mktemp("lora"), 24))
    with serving(wide, lora_modules=adapters, max_tokens_limit=2, embedding_model=MINILM) as rig:
        yield rig


@pytest.mark.parametrize("path", BODIES)
def test_an_adapters_name_reaches_the_engine_and_comes_back(tuned, path):
    for name, adapter in [("sql", "sql"), ("org/wide", None), (None, None)]:
        status, answer, _ = fetch(tuned.url + path, BODIES[path] | {"model": name})
        assert status == 200 and [each.adapter for each in tuned.stages.admitted] == [adapter]
        assert not path.startswith("/v1") or answer["model"] == (name or "org/wide")
    status, answer, _ = fetch(tuned.url + path, BODIES[path] | {"model": "sqll"})
    assert status == 404 and "org/wide, sql, org/poet" in answer["error"]["message"]


def test_each_adapter_has_its_own_fingerprint(tuned):
    names = "org/wide", "sql", "org/poet"
    answers = [tuned.openai.completions.create(model=name, prompt="a") for name in names]
    assert len({answer.system_fingerprint for answer in answers}) == 3


def test_adapters_are_listed_under_their_base(tuned):
    parents = {model.id: model.parent for model in tuned.openai.models.list()}
    assert parents == {"org/wide": None, "sql": "org/wide", "org/poet": "org/wide", MINILM: None}
    assert tuned.openai.models.retrieve("org/poet").parent == "org/wide"
    with pytest.raises(openai.NotFoundError):
        tuned.openai.models.retrieve("poet")
    assert fetch(f"{tuned.url}/tokenize", {"model": "sql", "prompt": "a"})[0] == 200


def test_among_several_names_only_the_embedding_models_embeds(tuned):
    for name, status in [(MINILM, 200), (None, 200), ("sql", 400), ("org/wide", 400), ("x", 404)]:
        assert fetch(f"{tuned.url}/v1/embeddings", {"model": name, "input": "a"})[0] == status


def test_routing_sees_no_prefix_in_common_between_adapters():
    def marks(adapter, length=200):
        request = Request("", list(range(length)), SamplingParams(1), adapter=adapter)
        return prefix_hashes(routing_bytes(request)).keys()

    assert marks("a", 100) and marks("a", 100) < marks("a")
    assert not (marks("a") & marks("b") or marks("a") & marks(None))


@pytest.mark.parametrize(
    "line",
    [
        "--lora-modules a=p b=q MODEL --seed=1",
        "MODEL --lora-modules=a=p --seed=1 --lora-modules b=q",
        'MODEL --seed=1 --lora-modules {"name":"a","path":"p"} {"name":"b","path":"q"}',
        "MODEL --lora-modules a=p,b=q --seed=1",
    ],
)
def test_the_flag_takes_vllms_forms(line):
    arguments = join_adapters(line.split())
    value = arguments.pop(arguments.index("--lora-modules") + 1)
    assert read_settings({"lora_modules": value}, {}).lora_modules == {"a": "p", "b": "q"}
    assert sorted(arguments) == ["--lora-modules", "--seed=1", "MODEL"]
