"""A later start reads the node's cache, and whatever has happened to that, gives the same bits."""

import os
import shutil
from dataclasses import replace

import pytest
import torch

from octavo import fingerprint
from octavo.engine.config import EngineConfig
from octavo.engine.startup import cached_start
from octavo.models.loader import quantizer
from octavo.models.loader.source import ModelSource
from octavo.node_cache import NodeCache
from tests.support.engines import load, logits_of, random_ids, request, save_tiny
from tests.support.families import save_family


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cached_start, "_MIN_WEIGHTS", 0)
    monkeypatch.setattr("octavo.node_cache._SPARE_DISK_BYTES", 0)
    return tmp_path / "cache/octavo"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Loads the model in `tmp_path`. Gives its logits, and how many matrices were quantised."""
    quantize, calls = quantizer.quantize_weight, []
    monkeypatch.setattr(quantizer, "quantize_weight", lambda *a: calls.append(0) or quantize(*a))

    def start(**settings):
        calls.clear()
        engine = load(tmp_path, **{"node_cache_gib": 1} | settings)
        return logits_of(engine, request("target", random_ids(20), 2))[0], len(calls)

    return start


@pytest.mark.parametrize("quantization", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("name", ["phi3", "gemma4-moe", "granite4-h-moe", "qwen3-next", "gpt-oss"])
def test_the_second_start_quantises_nothing(tmp_path, start, name, quantization):
    save_family(tmp_path, name)
    expected, count = start(quantization=quantization, node_cache_gib=0)
    first, second = start(quantization=quantization), start(quantization=quantization)
    assert torch.equal(first[0], expected) and torch.equal(second[0], expected)
    assert 0 < first[1] <= count and second[1] == 0


def test_damaged_and_missing_files_are_made_again(tmp_path, start, cache):
    save_tiny(tmp_path)
    expected, _ = start()
    flipped, cut, emptied, longer, gone, *_ = cache.glob("weights-*/*")
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    cut.write_bytes(cut.read_bytes()[:-20])
    longer.write_bytes(longer.read_bytes() + b"\0")
    emptied.write_bytes(b"")
    gone.unlink()
    found, count = start()
    assert torch.equal(found, expected) and count == 5 and start()[1] == 0


def test_weights_that_are_rewritten_in_place_are_not_taken_from_the_cache(tmp_path, start):
    save_tiny(tmp_path)
    config = EngineConfig(ModelSource(str(tmp_path)), node_cache_gib=1)
    path = tmp_path / "model.safetensors"
    before = start()[0]
    hashed = cached_start.hash_of_weights(config)
    times = path.stat()
    save_tiny(tmp_path / "other", initializer_range=0.1)
    path.write_bytes((tmp_path / "other/model.safetensors").read_bytes())
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` and rsync leave it
    assert torch.equal(after := start()[0], start(node_cache_gib=0)[0])
    assert not torch.equal(after, before) and cached_start.hash_of_weights(config) != hashed


def test_the_hash_is_read_once_and_is_that_of_the_content(tiny, monkeypatch):
    config = EngineConfig(ModelSource(str(tiny)), node_cache_gib=1)
    expected = fingerprint.of_files(config.source.weight_files())
    assert cached_start.hash_of_weights(replace(config, node_cache_gib=0)) == expected
    assert cached_start.hash_of_weights(config) == expected
    monkeypatch.delattr(fingerprint, "of_files")
    assert cached_start.hash_of_weights(config) == expected


def test_the_entries_used_longest_ago_make_room_and_nothing_else_is_deleted(cache):
    small = NodeCache(1000 / 2**30)
    folders = {key: small.entry("weights", key, 400) for key in "ab"}
    (cache / "notes").mkdir()
    for age, folder in enumerate([*folders.values(), cache / "notes"]):
        (folder / "file").write_bytes(bytes(400))
        os.utime(folder, (age, age))
    assert small.entry("weights", "a", 400) == folders["a"]
    new = small.entry("weights", "c", 400)
    assert set(cache.iterdir()) == {folders["a"], new, cache / "notes"}
    assert small.entry("weights", "d", 1001) is None and folders["a"].exists()


def test_a_cache_that_cannot_be_written_only_warns(tmp_path, start, cache, caplog):
    save_tiny(tmp_path)
    expected, count = start()
    shutil.rmtree(cache)
    cache.touch()
    found, again = start()
    assert torch.equal(found, expected) and again == count and "keeping no weights" in caplog.text


def test_triton_compiles_into_the_cache_unless_it_has_a_folder(tiny, cache, monkeypatch):
    config = EngineConfig(ModelSource(str(tiny)), device="cuda", node_cache_gib=2)
    monkeypatch.setenv("TRITON_CACHE_DIR", "mine")
    cached_start.keep_compiled_kernels(config)
    assert os.environ.pop("TRITON_CACHE_DIR") == "mine"
    cached_start.keep_compiled_kernels(config)
    assert [os.environ["TRITON_CACHE_DIR"]] == list(map(str, cache.glob("kernels-*")))
