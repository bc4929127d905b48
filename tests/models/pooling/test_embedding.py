"""Small random sentence-transformers models, against the library that wrote them."""

import json
import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from octavo.api.errors import status_of
from octavo.config.served_model import resolve_pooling
from octavo.config.settings import Settings
from octavo.errors import StartupError
from octavo.models.pooling.embedding_model import EmbeddingModel
from octavo.models.pooling.inputs import EmbedInput, EmbedJob, TokenizeJob, group_by_length

TEXTS = ["a b c d e", "B a", "c a b e", "e d " * 30]
MODES = "lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"
OWN, OVERALL = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING, DENSE = "1_Pooling/config.json", "2_Dense/config.json"


def save(folder, family="bert", **tokenizer):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    words = "[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *"abcdeB"
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, False, **tokenizer).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "d_ff": 24}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 32}
    config = transformers.AutoConfig.for_model(family, vocab_size=len(words), **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    parts = [
        modules.Transformer(str(folder), max_seq_length=20),
        modules.Pooling(16, MODES),
        modules.Dense(96, 12, use_residual=True),
        modules.Dropout(),
        modules.Dense(12, 12, False, torch.nn.GELU(), use_residual=True),
    ]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tmp_path_factory.mktemp("sentences"))


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read(folder, **settings):
    return resolve_pooling(Settings(embedding_model=str(folder), **settings))[0]


def check_against_the_library(folder, **settings):
    from sentence_transformers import SentenceTransformer

    model = EmbeddingModel(config := read(folder, **settings))
    (vectors,) = model.embed(
        [EmbedJob(model.tokenize(TokenizeJob(TEXTS, 0, config.context_length)))]
    )
    found = np.stack([np.frombuffer(vector, "<f4") for vector in vectors])
    expected = SentenceTransformer(str(folder), device="cpu", **settings).encode(TEXTS)
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("family", ["bert", "roberta", "t5", "qwen3"])
def test_every_pooling_and_dense_layer_matches(tmp_path, family):
    sides = {"padding_side": "left", "truncation_side": "left"} if family == "qwen3" else {}
    check_against_the_library(save(tmp_path, family, **sides))


@pytest.mark.parametrize("pooled", [True, False])
def test_the_default_prompt_and_a_saved_cut_match(folder, pooled):
    edit(folder / OVERALL, prompts={"query": "d e "}, default_prompt_name="query", truncate_dim=7)
    edit(folder / POOLING, include_prompt=pooled)
    check_against_the_library(folder)


def test_the_old_layout_matches_with_its_pickles_and_subfolder(folder):
    kinds = "Transformer", "Pooling", "Dense", "Normalize"
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{k}", "type": f"sentence_transformers.models.{k}"}
        for n, k in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / OWN).write_text('{"max_seq_length": 11, "do_lower_case": true}')
    switches = "lasttoken", "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens"
    switches = {f"pooling_mode_{name}": True for name in (*switches, "weightedmean_tokens")}
    (folder / POOLING).write_text(json.dumps({"word_embedding_dimension": 16} | switches))
    for file in list(folder.rglob("model.safetensors")):
        torch.save(load_file(file), file.with_name("pytorch_model.bin"))
        file.unlink()
    (folder / "0_Transformer").mkdir()
    for file in [folder / OWN, folder / "config.json", *folder.glob("[tp]*")]:
        file.rename(folder / "0_Transformer" / file.name)
    check_against_the_library(folder)


def test_its_own_code_runs_only_when_trusted(folder, monkeypatch, tmp_path):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    (folder / "own.py").write_text(
        "import transformers\n"
        "class Own(transformers.BertModel):\n"
        "    def forward(self, input_ids, attention_mask, **rest):\n"
        "        return super().forward(10 - input_ids, attention_mask)\n"
    )
    edit(folder / "config.json", auto_map={"AutoModel": "own.Own"})
    with pytest.raises(StartupError, match="--trust-remote-code"):
        read(folder)
    check_against_the_library(folder, trust_remote_code=True)


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        (OVERALL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (OVERALL, {"default_prompt_name": "absent"}, "absent"),
        (OWN, {"transformer_task": "fill-mask"}, "transformer_task"),
        (OWN, {"modality_config": {"message": {}}}, "modality_config"),
        (OWN, {"model_args": {"is_causal": False}}, "model_args"),
        (POOLING, {"pooling_mode": "median"}, "median"),
        (DENSE, {"activation_function": "os.abort"}, "activation_function"),
        (DENSE, {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("config.json", {"is_encoder_decoder": True}, "encoder-decoder"),
    ],
)
def test_what_would_change_the_vectors_is_refused_by_name(folder, file, changes, named):
    edit(folder / file, **changes)
    with pytest.raises(StartupError, match=named):
        read(folder)


@pytest.mark.parametrize(
    ("change", "named"),
    [({"type": "sentence_transformers.models.LSTM"}, "LSTM"), ({"path": "../x"}, "outside")],
)
def test_a_strange_module_is_refused(folder, change, named):
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, modules[-1] | change]))
    with pytest.raises(StartupError, match=named):
        read(folder)


def test_a_chat_model_or_a_taken_name_is_refused(tiny, saved):
    with pytest.raises(StartupError, match="a chat model goes under --model"):
        read(tiny)
    with pytest.raises(StartupError, match="is another model's"):
        read(saved, served_model_name=str(saved))


@pytest.mark.parametrize(
    "file", ["model.safetensors", "2_Dense/model.safetensors", POOLING, "tokenizer.json"]
)
def test_a_truncated_or_missing_file_is_one_line(folder, file):
    for damage in (lambda path: os.truncate(path, path.stat().st_size - 9), os.unlink):
        damage(folder / file)
        with pytest.raises(StartupError, match=r"^[^\n]*$"):
            config = read(folder)
            EmbeddingModel(config) if file == "tokenizer.json" else config.weight_files()


@pytest.mark.parametrize("path", [".", "2_Dense"])
def test_a_pickle_runs_no_code(folder, path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    (folder / path / "model.safetensors").unlink()
    torch.save({"linear.weight": Trap()}, folder / path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="cannot load"):
        EmbeddingModel(read(folder))
    assert not (folder / "ran").exists()


def test_a_missing_tensor_is_not_left_random(folder):
    tensors = load_file(file := folder / "model.safetensors")
    save_file({k: v.clone() for k, v in tensors.items() if "query.bias" not in k}, file)
    with pytest.raises(StartupError, match=r"lack .*query\.bias"):
        EmbeddingModel(read(folder))


def test_a_job_that_breaks_the_model_fails_alone(saved):
    good, bad = EmbedJob([EmbedInput([0, 5, 2])]), EmbedJob([EmbedInput([0, 999, 2])])
    model = EmbeddingModel(read(saved))
    first, failure, last = model.embed([good, bad, good])
    assert first == last == model.embed([good])[0] and status_of(failure) == 500


def test_groups_are_bounded_and_mostly_not_padding():
    passages = [EmbedInput([0] * length) for length in (3, 100, 40, 30, 4, 31, 12)]
    assert list(group_by_length(passages, 90)) == [[1], [2, 5], [3], [6], [4, 0]]
