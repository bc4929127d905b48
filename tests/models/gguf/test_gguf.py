"""GGUF files, against the `gguf` package for their blocks and transformers for the rest."""

import os
import random
import resource
import struct
import subprocess
import sys
import time

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

import octavo_kernels
from octavo.errors import StartupError
from octavo.models.gguf import blocks, header
from octavo.models.loader.matrices import dequantized, from_low_bit_rows
from octavo.models.loader.source import ModelSource
from octavo.models.loader.tokenizer import load_tokenizer
from tests.models.quantization.test_formats import IDS, logits
from tests.models.quantization.test_low_bit_formats import check
from tests.support import mock_hub
from tests.support.engines import NATIVE, load, relative_error, save_tiny
from tests.support.gguf_files import TYPES, quantized, write_gguf
from tests.support.kernels import blank, ints, written
from tests.support.live_server import fetch
from tests.support.logits import logits_at_each_position
from tests.support.server import serving

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
SIZES |= {"initializer_range": 0.06, "vocab_size": 400}
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch, smol):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"), **SIZES)


@pytest.fixture
def file(model, smol, tmp_path):
    return write_gguf(tmp_path / "model.gguf", model, smol)


def by_transformers(file):
    loaded = AutoModelForCausalLM.from_pretrained(
        file.parent, gguf_file=file.name, dtype=torch.float32
    )
    return logits(loaded)


def test_the_types_have_the_packages_numbers_and_sizes():
    for number, kind in header.TYPES.items():
        assert kind == (TYPES(number).name, *gguf.GGML_QUANT_SIZES[TYPES(number)])
    assert all(TYPES(number).name == name for number, name in header._OTHER_TYPES.items())


@pytest.mark.parametrize(
    "kind", [each for each in header.TYPES.values() if each.block_weights > 1], ids=str
)
def test_blocks_decode_to_the_packages_weights(kind):
    torch.manual_seed(0)
    data = quantized(torch.randn(5, 512), TYPES[kind.name])
    rows = blocks.decode(kind.name, torch.from_numpy(data).view(5, -1, kind.block_bytes), 512)
    matrix = from_low_bit_rows("tensor", rows, torch.float32)
    expected = torch.from_numpy(gguf.quants.dequantize(data, TYPES[kind.name]))
    torch.testing.assert_close(dequantized(matrix, torch.float32), expected, atol=1e-6, rtol=1e-5)
    for name in NATIVE:  # the kernels hold the file's weights exactly, in about its size
        ops, ids = octavo_kernels.create("cpu", 1, name), ints(range(5))
        ops.embed(out := blank(ops, 5, 512), ops.weight([matrix]), ids, ids)
        torch.testing.assert_close(written(out), expected, atol=1e-6, rtol=1e-5)
        assert ops.packed_bytes(matrix) - 4 * 5 < 1.03 * data.size


def q4_k_m(name):
    return TYPES.Q6_K if "attn_v" in name or "ffn_down" in name else TYPES.Q4_K


@pytest.mark.parametrize(
    ("family", "type_of"),
    [("llama", lambda name: TYPES.Q4_0), ("llama", q4_k_m), ("qwen2", lambda name: TYPES.Q5_1)],
    ids=["llama Q4_0", "llama Q4_K_M", "qwen2 Q5_1"],
)
def test_a_file_gives_transformers_logits(smol, tmp_path, family, type_of):
    model = save_tiny(tmp_path / "model", family, **SIZES)
    file = write_gguf(tmp_path / "model.gguf", model, smol, type_of)
    runtime = check(file, by_transformers(file)).runtime
    assert runtime.checkpoint_format == "gguf"
    assert runtime.quantization == type_of("other").name.lower()


def test_an_unquantised_file_is_quantised_at_load_and_a_split_one_is_whole(model, smol, tmp_path):
    write_gguf(tmp_path / "m.gguf", model, smol, lambda name: TYPES.F32, split=8)
    parts = sorted(tmp_path.glob("m-*.gguf"))
    assert len(parts) == 3 and load(parts[0]).runtime.quantization == "fp8"
    engine = load(parts[1], quantization="none", dtype="float32")
    assert relative_error(logits_at_each_position(engine, IDS), logits(model)) < 1e-4
    parts[2].unlink()
    with pytest.raises(StartupError, match=parts[2].name):
        load(parts[0])
    with pytest.raises(StartupError, match="one of 3 parts"):
        load(parts[0].rename(tmp_path / "renamed.gguf"))


def test_the_tokenizer_gives_the_ids_of_the_one_that_was_converted(smol, tokenizer, tmp_path):
    model = save_tiny(tmp_path / "model", hidden_size=32, num_attention_heads=2, vocab_size=49152)
    file = write_gguf(tmp_path / "model.gguf", model, smol, lambda name: TYPES.F16)
    ours, rng = load_tokenizer(ModelSource(str(file)).folder()), random.Random(0)
    pieces = [
        "the",
        " cat",
        "'s",
        "I'M",
        "12345",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\t",
        "日本語",
        "🙂",
        "é",
        "?!",
    ]
    for _ in range(300):
        text = "".join(rng.choices([*pieces, "<|im_start|>"], k=rng.randrange(12)))
        assert (
            ours.encode(text) == tokenizer.encode(text) and ours.decode(ours.encode(text)) == text
        )


def test_the_server_chats_by_the_files_template_which_runs_in_the_sandbox(
    file, model, smol, tmp_path
):
    with serving(file) as server:
        status, answer, _ = fetch(f"{server.url}/v1/chat/completions", HELLO)
    assert status == 200 and answer["usage"]["prompt_tokens"] > 20
    escape = f"{{{{ lipsum.__globals__.os.mkdir('{tmp_path}/made') }}}}"
    file = write_gguf(tmp_path / "bad.gguf", model, smol, **{"tokenizer.chat_template": escape})
    with serving(file) as server:
        status, answer, _ = fetch(f"{server.url}/v1/chat/completions", HELLO)
    assert status == 400 and "unsafe" in answer["error"]["message"]
    assert not (tmp_path / "made").exists()


def test_a_tag_downloads_only_its_file_and_later_needs_no_hub(file, tmp_path):
    folder = tmp_path / "hub"
    folder.mkdir()
    for name in (
        "m-Q4_0.gguf",
        "m-UD-Q4_0.gguf",
        "m-IQ4_0.gguf",
        "m-Q8_0.gguf",
        "mmproj-Q4_0.gguf",
    ):
        (folder / name).write_bytes(file.read_bytes())
    script = "import sys; from octavo.models.loader.source import ModelSource as Source; "
    script += "print(Source(sys.argv[1]).pinned().weight_files()[0].name)"

    def fetched(tag, **more):
        command = [sys.executable, "-c", script, f"{mock_hub.NAME}:{tag}"]
        done = subprocess.run(command, env=variables | more, capture_output=True, text=True)
        return done.stdout.strip() or done.stderr.splitlines()[-1]

    with mock_hub.hub(folder) as hub:
        variables = os.environ | hub.variables(str(tmp_path / "downloads"))
        assert fetched("q4_0") == "m-Q4_0.gguf"
        assert [name for name in hub.downloads if name.endswith(".gguf")] == ["m-Q4_0.gguf"]
        assert fetched("Q5_K_M").endswith("it has: IQ4_0, Q4_0, Q8_0")
    assert fetched("Q4_0", HF_HUB_OFFLINE="1") == "m-Q4_0.gguf"


@pytest.mark.parametrize(
    ("changes", "settings", "said"),
    [
        ({"type_of": lambda name: TYPES.TQ2_0}, {}, "the type TQ2_0"),
        ({"general.architecture": "rwkv7"}, {}, "rwkv7"),
        ({"tokenizer.ggml.pre": "new"}, {}, "tokenizer.ggml.pre is 'new'"),
        ({"llama.block_count": "2"}, {}, "llama.block_count"),
        ({}, {"backend": "transformers"}, "needs the native backend"),
        ({}, {"quantization": "int4"}, "quantised already"),
    ],
)
def test_what_cannot_be_served_is_named(model, smol, tmp_path, changes, settings, said):
    with pytest.raises(StartupError, match=said):
        load(write_gguf(tmp_path / "model.gguf", model, smol, **changes), **settings)


def test_a_cut_or_false_file_is_refused_in_one_line_or_is_harmless(file, tmp_path):
    """Each number of the header in turn is made huge. Memory may grow by 300 MiB in all."""
    data, reader, rng = file.read_bytes(), gguf.GGUFReader(file), random.Random(0)
    places = [8, 16]
    for field in [*reader.fields.values()][3:] + [each.field for each in reader.tensors[:3]]:
        ends = torch.tensor([part.nbytes for part in field.parts[:6]]).cumsum(0)
        places += [field.offset, *(field.offset + ends[1:-1]).tolist()]
    cuts = [0, 3, 20, len(data) - 40, *rng.sample(range(reader.data_offset), 10)]
    files = [data[:size] for size in cuts]
    files += [data[:at] + struct.pack("<I", 2**31 - 32) + data[at + 4 :] for at in places]
    before, refused = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    for index, content in enumerate(files):
        (path := tmp_path / f"{index}.gguf").write_bytes(content)
        began = time.process_time()
        try:
            load(path, num_blocks=4)
        except StartupError as error:
            assert "\n" not in str(error) and time.process_time() - began < 5
            refused.append(index)
        path.unlink()
    assert set(refused) >= set(range(len(cuts))) and len(refused) > 0.85 * len(files)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 300 << 10
