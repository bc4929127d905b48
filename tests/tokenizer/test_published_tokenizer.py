"""Every stage splits text as the model's own tokenizer.json does."""

import json
import random
import shutil

import pytest
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

from octavo.models.loader.tokenizer import load_tokenizer
from octavo.tokenizer.vocabulary import GrammarVocabulary
from tests.support.engines import ROOT, save_tiny
from tests.support.live_server import fetch
from tests.support.server import serving

PIECES = [
    "1",
    "23",
    "4567",
    ".",
    "\n",
    "\n\n",
    "\r\n",
    " ",
    "   ",
    "\t",
    "go",
    "é",
    "日",
    "x=",
    "'s",
]


def sample_texts(count):
    """Runs of digits and white space, and stretches of this project's code."""
    draw, code = random.Random(0), (ROOT / "kernels/csrc/attention.h").read_text()
    texts = ["Steps:\n\n1. go"]
    while len(texts) < count:
        start = draw.randrange(len(code))
        texts += [code[start : start + 200], "".join(draw.choices(PIECES, k=12))]
    return texts


def test_tokenize_gives_the_ids_of_the_published_file(smol, tmp_path):
    for file in smol.glob("*token*.json"):
        shutil.copy(file, tmp_path)
    save_tiny(tmp_path, vocab_size=49152, hidden_size=24)
    published, texts = Tokenizer.from_file(str(smol / "tokenizer.json")), sample_texts(2000)
    with serving(tmp_path) as rig:
        found = [fetch(f"{rig.url}/tokenize", {"prompt": text})[1]["tokens"] for text in texts]
    assert found == [encoding.ids for encoding in published.encode_batch(texts)]
    assert GrammarVocabulary(tmp_path).encode(texts[0].encode()) == found[0]


@pytest.mark.parametrize(("mark", "pieces"), [("[INST]", ["1", "2", "3"]), ("<|eot|>", ["123"])])
def test_the_split_pattern_is_repaired_only_in_mistrals_own_vocabulary(tmp_path, mark, pieces):
    words = ["1", "2", "3", "123", *(f"w{number}" for number in range(100_000))]
    made = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "1"))
    steps = [pre_tokenizers.Split(Regex(r"\p{N}{1,3}"), "isolated")]
    made.pre_tokenizer = pre_tokenizers.Sequence(steps)
    made.add_special_tokens([mark])
    made.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": "mistral", "transformers_version": "4.50.0"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert load_tokenizer(tmp_path).tokenize("123") == pieces
