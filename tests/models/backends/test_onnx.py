"""Exported graphs on ONNX Runtime, against the torch models that they came from."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
import torch
from openai._streaming import SSEDecoder
from torch.nn.functional import pad

from octavo.errors import StartupError
from octavo.models.backends.onnx import OnnxModel
from octavo.models.loader.source import ModelSource
from tests.support import mock_hub
from tests.support.backends import PROMPT, assert_matches, engine_of, neighbours, torch_logits
from tests.support.engines import ROOT, VOCABULARY, relative_error, save_tiny
from tests.support.live_server import QUESTION, fetch
from tests.support.onnx_exports import export, quantize, save, save_hybrid
from tests.support.server import serving

# Each graph's model, and how it is exported.
GRAPHS = {
    "llama": ("llama", {}),
    "llama_fused": ("llama", {"fused": True}),
    "llama_half": ("llama", {"cache_type": torch.float16}),
    "gpt2": ("gpt2", {}),
    "hybrid": ("hybrid", {}),
    "hybrid_fused": ("hybrid", {"fused": True}),
    "hybrid_restarting": ("hybrid", {"fused": True, "restarts": True}),
}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Each graph's folder and torch model."""
    root = tmp_path_factory.mktemp("exports")
    models = {
        "llama": save_tiny(root / "llama", hidden_size=48),
        "gpt2": save_tiny(root / "gpt2", "gpt2", num_key_value_heads=6),
        "hybrid": save_hybrid(root / "hybrid", VOCABULARY),
    }
    for name, (family, options) in GRAPHS.items():
        export(models[family], root / family / f"onnx/{name}.onnx", **options)
    quantize(root / "llama/onnx/llama.onnx", root / "llama/onnx/llama_q4.onnx")
    for weights in root.glob("*/*.safetensors"):
        weights.unlink()
    return {name: (root / family, models[family]) for name, (family, _) in GRAPHS.items()}


@pytest.fixture
def graph(exports, tmp_path):
    """A copy of the hybrid's graph, to spoil."""
    return shutil.copytree(exports["hybrid"][0], tmp_path / "copy") / "onnx/hybrid.onnx"


def onnx_model_of(graph, device="cpu"):
    folder = graph.parent.parent
    files = ModelSource(str(folder), onnx_file=graph.stem).weight_files()
    return OnnxModel(files, json.loads((folder / "config.json").read_text()), device, 1)


def prompt_step(onnx_model, prompt):
    ids = torch.tensor([prompt])
    return onnx_model(ids, torch.arange(len(prompt))[None], torch.ones_like(ids), None, 3)


def prompt_logits(onnx_model):
    return prompt_step(onnx_model, PROMPT)[0][0]


def edited(change):
    def edit(path):
        proto = onnx.load(path)
        change(proto.graph)
        save(proto, path)

    return edit


def named(values, name):
    return next(value for value in values if value.name == name)


@pytest.fixture
def shapes(monkeypatch):
    """Of the ids in each call of a graph."""
    seen, call = [], OnnxModel.__call__
    monkeypatch.setattr(
        OnnxModel, "__call__", lambda s, ids, *rest: seen.append(ids.shape) or call(s, ids, *rest)
    )
    return seen


def engine_for(exports, name, **settings):
    return engine_of(exports[name][0], onnx_file=name, **settings)


def assert_matches_torch(exports, name, engine, *others):
    assert_matches(exports[name][1], engine, *others, tolerance=3e-3 if "half" in name else 1e-4)


@pytest.mark.parametrize("name", GRAPHS)
def test_logits_match_torch_alone_and_in_a_ragged_batch(exports, shapes, name):
    engine = engine_for(exports, name)
    shapes.clear()
    assert_matches_torch(exports, name, engine)
    assert_matches_torch(exports, name, engine, *neighbours(1, 70, 18))
    assert (4, 1) in shapes


@pytest.mark.parametrize("name", GRAPHS)
def test_a_prompt_runs_in_chunks_only_where_the_graph_can_continue_a_cache(exports, shapes, name):
    engine = engine_for(exports, name, max_num_batched_tokens=16, max_num_seqs=4)
    shapes.clear()
    assert_matches_torch(exports, name, engine, *neighbours(5))
    assert max(tokens for _, tokens in shapes) <= 16 or "restarting" in name


@pytest.mark.parametrize("name", ["llama", "hybrid_fused", "hybrid_restarting"])
def test_a_preempted_request_goes_on_with_the_same_logits(exports, name):
    engine = engine_for(exports, name, num_blocks=8, max_model_len=96)
    assert_matches_torch(exports, name, engine, *neighbours(58, tokens=30))
    assert engine.scheduler.preemptions


@pytest.mark.parametrize("name", ["llama", "hybrid", "llama_fused", "hybrid_fused"])
def test_plain_attention_takes_padding_on_the_left_and_fused_on_the_right(exports, name):
    folder, model = exports[name]
    onnx_model, lengths = onnx_model_of(folder / f"onnx/{name}.onnx"), torch.tensor([[4], [9]])
    caches = [prompt_step(onnx_model, PROMPT[:length])[1] for length in (4, 9)]
    mask, sides = (torch.arange(10) <= lengths).long(), (0, 0, 0, 5)
    if "fused" not in name:
        mask, sides = mask.flip(1), (0, 0, 5, 0)
    cache = {
        key: torch.cat([pad(short, sides) if "key_values" in key else short, caches[1][key]])
        for key, short in caches[0].items()
    }
    logits, _ = onnx_model(torch.tensor(PROMPT)[lengths], lengths, mask, cache, 1)
    expected = torch_logits(model, PROMPT[:10], 10)[lengths]
    assert relative_error(logits, expected, 2).max() < 1e-4


def test_four_bits_are_smaller_and_close(exports):
    folder, model = exports["llama"]
    full, small = (onnx_model_of(folder / f"onnx/{name}.onnx") for name in ("llama", "llama_q4"))
    assert 0.01 < relative_error(prompt_logits(small), torch_logits(model, PROMPT, 3)) < 0.4
    assert small.weight_bytes < full.weight_bytes * 0.6
    assert (small.provider, small.dtype) == ("CPUExecutionProvider", "float32")
    assert onnx_model_of(folder / "onnx/llama_half.onnx").dtype == "float16"


@pytest.mark.parametrize("kind", ["plain", "q4", "hybrid"])
def test_a_graph_streams_a_chat(tokenizer, tmp_path, kind):
    tokenizer.save_pretrained(tmp_path)
    if kind == "hybrid":
        model = save_hybrid(tmp_path, len(tokenizer))
    else:
        model = save_tiny(tmp_path, vocab_size=len(tokenizer), hidden_size=48)
    export(model, tmp_path / "onnx/model.onnx", fused=kind == "hybrid")
    (tmp_path / "model.safetensors").unlink()
    if kind == "q4":
        quantize(tmp_path / "onnx/model.onnx", tmp_path / "onnx/model_q4.onnx")
    body = {"messages": QUESTION, "temperature": 0, "max_new_tokens": 10}
    with serving(tmp_path, onnx_file="model_q4" if kind == "q4" else "model") as rig:
        stream = fetch(f"{rig.url}/chat/stream", body)[1]
        prompt, whole = rig.stages.admitted[0].prompt, fetch(f"{rig.url}/chat", body)[1]
    *pieces, done = (event.data for event in SSEDecoder().iter_bytes(iter([stream.encode()])))
    assert ("".join(pieces), done, whole["completion_tokens"]) == (whole["content"], "[DONE]", 10)
    if kind != "q4":
        ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=10)
        assert whole["content"] == tokenizer.decode(ids[0, len(prompt) :])


def open_dimensions(graph):
    for given in graph.input:
        for axis, size in enumerate(given.type.tensor_type.shape.dim):
            size.dim_param = size.dim_param or f"{given.name}_{axis}"


def test_config_json_gives_the_dimensions_that_a_graph_leaves_open(exports, graph):
    edited(open_dimensions)(graph)
    expected = torch_logits(exports["hybrid"][1], PROMPT, 3)
    assert relative_error(prompt_logits(onnx_model_of(graph)), expected) < 1e-4
    (graph.parent.parent / "config.json").write_text("{}")
    with pytest.raises(StartupError, match=r"leaves dimension 1 of past_conv\.0 open"):
        onnx_model_of(graph)


def test_a_merged_graph_is_told_whether_there_is_a_cache(graph):
    def add_branch(graph):
        """Its logits become NaN without a cache."""
        helper, types = onnx.helper, onnx.TensorProto
        graph.input.append(helper.make_tensor_value_info("use_cache_branch", types.BOOL, [1]))
        for node in graph.node:
            node.output[:] = ["raw" if name == "logits" else name for name in node.output]
        graph.initializer.append(helper.make_tensor("nan", types.FLOAT, [], [torch.nan]))
        graph.node.append(helper.make_node("Where", ["use_cache_branch", "raw", "nan"], ["logits"]))

    edited(add_branch)(graph)
    onnx_model, one = onnx_model_of(graph), torch.ones(1, 1, dtype=torch.int64)
    first, cache = onnx_model(one, one - 1, one, None, 1)
    second, _ = onnx_model(one, one, one.expand(1, 2), cache, 1)
    assert first.isnan().all() and second.isfinite().all()


def add_input(name, kind=onnx.TensorProto.FLOAT):
    return edited(lambda g: g.input.append(onnx.helper.make_tensor_value_info(name, kind, [1, 1])))


def drop_output(name):
    return edited(lambda graph: graph.output.remove(named(graph.output, name)))


def fix_length(graph):
    named(graph.input, "past_key_values.1.key").type.tensor_type.shape.dim[2].dim_value = 64


def data_of(graph):
    return graph.with_suffix(".onnx_data")


SPOILED = {
    r"cannot load .*hybrid\.onnx: .*parsing failed": lambda path: os.truncate(path, 3001),
    r"cannot load .*hybrid\.onnx_data": lambda path: data_of(path).unlink(),
    r"cannot load .*out of bounds": lambda path: os.truncate(data_of(path), 3000),
    r"asks for pixel_values; only input_ids": add_input("pixel_values"),
    r"asks for position_ids as a tensor\(string\)": add_input(
        "position_ids", onnx.TensorProto.STRING
    ),
    r"takes past_ssm\.2 but gives no present_ssm\.2": drop_output("present_ssm.2"),
    r"but gives no present\.1\.key": drop_output("present.1.key"),
    r"gives no logits": drop_output("logits"),
    r"fixes the length of past_key_values\.1\.key": edited(fix_length),
}


@pytest.mark.parametrize("message", SPOILED)
def test_a_bad_file_is_refused_in_one_line_that_names_the_cause(graph, capfd, message):
    SPOILED[message](graph)
    with pytest.raises(StartupError, match=message) as caught:
        onnx_model_of(graph)
    assert "\n" not in str(caught.value) and not capfd.readouterr().err


def test_a_missing_runtime_or_provider_is_named(graph, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(StartupError, match="no CUDAExecutionProvider: install onnxruntime-gpu"):
        onnx_model_of(graph, "cuda")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(StartupError, match=r"pip install 'octavo\[onnx\]'"):
        onnx_model_of(graph)


@pytest.mark.parametrize("homes", [("blobs", "blobs"), ("blobs/3f", "blobs/a0")])
def test_files_may_be_links_to_blobs_in_one_folder_or_several(graph, tmp_path, homes):
    expected = prompt_logits(onnx_model_of(graph))
    for index, (file, home) in enumerate(zip([graph, data_of(graph)], homes, strict=True)):
        (tmp_path / home).mkdir(parents=True, exist_ok=True)
        file.symlink_to(file.rename(tmp_path / home / str(index)))
    assert relative_error(prompt_logits(onnx_model_of(graph)), expected) < 1e-6


def test_only_the_chosen_graph_and_its_data_are_downloaded(exports, tmp_path):
    folder = exports["llama"][0]
    # A process of its own, since the hub's client reads its variables on import.
    script = (
        "from octavo.models.loader.source import ModelSource\n"
        f"source = ModelSource({mock_hub.NAME!r}, onnx_file='llama')\n"
        "print(source.folder(), *source.weight_files(), sep='\\n')"
    )
    with mock_hub.hub(folder) as server:
        for file in (folder / "onnx").iterdir():  # it lists by path, and serves by name
            server.files |= {f"onnx/{file.name}": file, file.name: file}
        variables = os.environ | server.variables(str(tmp_path))
        printed = subprocess.check_output([sys.executable, "-c", script], env=variables, cwd=ROOT)
    _, *files = map(Path, printed.decode().splitlines())
    fetched = sorted(name for name in server.downloads if "onnx" in name)
    assert fetched == [file.name for file in files] == ["llama.onnx", "llama.onnx_data"]
    assert all(file.is_symlink() for file in files)
    expected = torch_logits(exports["llama"][1], PROMPT, 3)
    assert relative_error(prompt_logits(OnnxModel(files, {}, "cpu", 1)), expected) < 1e-4
