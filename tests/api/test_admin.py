"""The routes that change weights and adapters: who may call them, on which files, to what end."""

import json
import threading

import httpx
import pytest

from tests.support.engines import eventually
from tests.support.server import serving
from tests.support.versions import save_lora, save_trained

WEIGHTS, LOAD, UNLOAD = (
    "/update_weights_from_disk",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
)
ROUTES = WEIGHTS, LOAD, UNLOAD, "/reset_prefix_cache"
ASKED = {"prompt": list(range(500, 540)), "seed": 1, "logprobs": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def root(wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("updates")
    (folder / "admin").write_text("admin\nboth")
    for place in folder / "runs", folder / "runs-private":
        save_trained(wide, place / "model")
        save_lora(wide, place / "a", 1), save_lora(wide, place / "b", 2)
    return folder


@pytest.fixture(scope="module")
def server(wide, root):
    given = {"admin_key_file": str(root / "admin"), "update_folders": str(root / "runs")}
    with serving(wide, ["user", "both"], max_loras=1, **given) as running:
        yield running


def post(rig, path, key="admin", **body):
    content, headers = json.dumps(body, default=str), {"x-api-key": key}
    return httpx.post(rig.url + path, content=content, headers=headers, timeout=60)


def answer(rig, **more):
    whole = post(rig, "/v1/completions", "user", **ASKED | more).json()
    return whole["choices"], whole["system_fingerprint"]


@pytest.mark.parametrize("path", ROUTES)
def test_only_a_separate_admin_key_may_call(server, rig, path):
    assert post(server, path, "wrong").status_code == 401
    for refused in post(server, path, "user"), post(server, path, "both"), post(rig, path):
        assert (refused.status_code, refused.json()["error"]["code"]) == (403, "admin_key_required")


def test_a_lone_api_key_is_refused_and_so_is_an_admin_with_no_folders(wide, root):
    with serving(wide, ["only"], update_folders=str(root)) as lone:
        assert [post(lone, path, "only").status_code for path in ROUTES] == [403] * 4
    with serving(wide, admin_key_file=str(root / "admin")) as closed:
        refused = post(closed, WEIGHTS, model_path=root / "runs/model")
        assert refused.status_code == 403 and "update_folders" in refused.text


def test_nothing_is_read_from_outside_the_listed_folders(server, wide, root):
    runs, private, before = root / "runs", root / "runs-private", answer(server)
    (runs / "link").symlink_to(private)
    models, adapters = (
        [each / name for each in (private, runs / "link")] for name in ("model", "a")
    )
    models += [runs / "../runs-private/model", root / "absent", root, "/"]
    for file in "model.safetensors", "config.json":
        models.append(save_trained(wide, runs / f"linked-{file}"))
        (models[-1] / file).unlink()
        (models[-1] / file).symlink_to(private / "model" / file)
    models.append(save_trained(wide, runs / "indexed"))
    (models[-1] / "model.safetensors").unlink()
    index = {"weight_map": {"all": "../../runs-private/model/model.safetensors"}}
    (models[-1] / "model.safetensors.index.json").write_text(json.dumps(index))
    for file in "adapter_model.safetensors", "adapter_config.json":
        adapters.append(save_lora(wide, runs / f"linked-{file}"))
        (adapters[-1] / file).unlink()
        (adapters[-1] / file).symlink_to(private / "a" / file)
    refusals = [post(server, WEIGHTS, model_path=each) for each in models]
    refusals += [post(server, LOAD, lora_name="x", lora_path=each) for each in adapters]
    assert [each.status_code for each in refusals] == [403] * 13
    assert answer(server) == before


def test_a_damaged_file_leaves_the_old_weights_serving(server, wide, root):
    before, file = answer(server), save_trained(wide, root / "runs/cut") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    for folder, cause in [
        (file.parent, "cannot read"),
        (root / "runs/absent", "not a folder"),
        ("org/model", "absolute path"),
    ]:
        refused = post(server, WEIGHTS, model_path=folder)
        assert refused.status_code == 400 and cause in refused.text
    assert answer(server) == before


def test_a_running_answer_ends_on_the_old_weights_and_the_next_has_the_new(server, wide, root):
    new, expected, found = (
        save_trained(wide, root / "runs/new", 7),
        answer(server, max_tokens=900),
        [],
    )
    running = threading.Thread(target=lambda: found.append(answer(server, max_tokens=900)))
    running.start()
    eventually(lambda: not server.stages.loop.idle)
    reply = post(server, WEIGHTS, model_path=new).json()
    after = answer(server)  # its prompt was cached under the old weights
    running.join()
    assert found == [expected] and expected[1] != after[1] == reply["system_fingerprint"]
    with serving(new, max_loras=1, update_folders=str(root)) as fresh:
        assert answer(fresh) == after


def test_an_adapter_is_loaded_replaced_and_unloaded(server, root):
    def names():
        listed = httpx.get(server.url + "/v1/models", headers={"x-api-key": "user"})
        return [each["id"] for each in listed.json()["data"]]

    base, a, b = answer(server), root / "runs/a", root / "runs/b"
    marked = post(server, LOAD, lora_name="sql", lora_path=a).json()["system_fingerprint"]
    first = answer(server, model="sql")
    assert names() == ["org/wide", "sql"] and first[1] == marked and first[0] != base[0]
    for name, cause in [
        ("sql", "load_inplace"),
        ("more", "max_loras is 1"),
        ("org/wide", "model's"),
    ]:
        assert cause in post(server, LOAD, lora_name=name, lora_path=b).json()["detail"]
    for folder in b, a, b:
        assert post(server, LOAD, lora_name="sql", lora_path=folder, load_inplace=True).is_success
        assert (answer(server, model="sql") == first) == (folder == a)
    assert post(server, UNLOAD, lora_name="sql").is_success and names() == ["org/wide"]
    assert post(server, "/v1/completions", model="sql", **ASKED).status_code == 404
    assert post(server, UNLOAD, lora_name="sql").status_code == 404
    assert answer(server) == base


def test_the_prefix_cache_is_emptied(server):
    def cached():
        usage = post(server, "/v1/completions", **ASKED).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32 and post(server, "/reset_prefix_cache").is_success
    assert (cached(), cached()) == (0, 32)
