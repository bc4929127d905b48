"""Builds the tokenizer that a GGUF file's metadata describes, to give llama.cpp's token ids."""

import json
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

Metadata = dict[str, Any]
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # types of token
# Tokens that end an answer in any model that has them as control tokens.
_END_NAMES = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}
_END_NAMES |= {"<|end_of_text|>", "<eos>"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's mark for a space

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # what may stand before a word


def _words(letters: str, digits: int) -> str:
    """The pattern that GPT-4 introduced, with runs of at most so many digits."""
    others = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}|{others}|{_SPACES}"


def _cased_words(ending: str, digits: int) -> str:
    """The pattern that GPT-4o introduced, which also splits where the case changes."""
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces of the one before
    whole_words: bool = False  # whether a piece that is in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise


_BY_NAMES = {
    "gpt-2 olmo mpt phi-2": _PreTokenizer((_GPT2,)),
    "smollm starcoder refact command-r": _PreTokenizer((r"\p{N}", _GPT2)),
    "llama3 llama-v3 llama-bpe falcon3": _PreTokenizer((_words(r"\p{L}", 3),), True, True),
    "dbrx smaug-bpe": _PreTokenizer((_words(r"\p{L}", 3),)),
    "qwen2 deepseek-r1-qwen stablelm2": _PreTokenizer((_words(r"\p{L}", 1),)),
    "qwen35": _PreTokenizer((_words(r"\p{L}\p{M}", 1),)),
    "tekken pixtral": _PreTokenizer((_cased_words("", 1),), True, True),
    "gpt-4o llama4": _PreTokenizer((_cased_words(f"{_ENDINGS}?", 3),)),
}
_PRE_TOKENIZERS = {name: each for names, each in _BY_NAMES.items() for name in names.split()}


def end_tokens(metadata: Metadata) -> list[int]:
    """Returns the ids at which generation stops."""
    named = (metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    typed = enumerate(zip(metadata["tokenizer.ggml.tokens"], _types(metadata), strict=True))
    known = {at for at, (token, kind) in typed if token in _END_NAMES and kind != _NORMAL}
    return sorted(known.union(each for each in named if each is not None))


def tokenizer_files(metadata: Metadata) -> dict[str, str]:
    """Returns the text of tokenizer.json and of tokenizer_config.json, by name."""
    tokens, kind = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.model"]
    if kind not in ("gpt2", "llama"):
        raise ValueError(f"its tokenizer is of the kind {kind!r:.40}, which is not supported")
    vocabulary = {token: index for index, token in enumerate(tokens)}
    named = {
        f"{name}_token": tokens[index]
        for name, key in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items()
        if (index := metadata.get(f"tokenizer.ggml.{key}_token_id", len(tokens))) < len(tokens)
    }
    if kind == "gpt2":
        tokenizer, adds_bos = _byte_level(metadata, vocabulary)
    else:
        tokenizer, adds_bos = _sentencepiece(metadata, vocabulary, named.get("unk_token")), True
    tokenizer.add_tokens(
        [
            AddedToken(token, special=own != _USER_DEFINED, normalized=False)
            for token, own in zip(tokens, _types(metadata), strict=True)
            if token and own in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    if metadata.get("tokenizer.ggml.add_bos_token", adds_bos) and (bos := named.get("bos_token")):
        first = {"id": "bos", "ids": [vocabulary[bos]], "tokens": [bos]}
        tokenizer.post_processor = TemplateProcessing("bos $A", "bos $A $B", [first])
    settings = named | {"chat_template": metadata.get("tokenizer.chat_template")}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}


def _types(metadata: Metadata) -> list[int]:
    count = len(metadata["tokenizer.ggml.tokens"])
    return metadata.get("tokenizer.ggml.token_type") or [_NORMAL] * count


def _byte_level(metadata: Metadata, vocabulary: dict[str, int]) -> tuple[Tokenizer, bool]:
    """Returns a byte-level BPE tokenizer, and whether such a one begins a text with BOS."""
    if (name := metadata.get("tokenizer.ggml.pre")) not in _PRE_TOKENIZERS:
        raise ValueError(
            f"its tokenizer.ggml.pre is {name!r:.40}, and only these are known: "
            + ", ".join(_PRE_TOKENIZERS)
        )
    pre = _PRE_TOKENIZERS[name]
    pairs = (merge.partition(" ")[::2] for merge in metadata["tokenizer.ggml.merges"])
    merges = [(a, b) for a, b in pairs if vocabulary.keys() >= {a, b, a + b}]
    tokenizer = Tokenizer(BPE(vocabulary, merges, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, pre.adds_bos


def _sentencepiece(
    metadata: Metadata, vocabulary: dict[str, int], unknown: str | None
) -> Tokenizer:
    """SentencePiece joins the neighbours whose union scores highest. That is BPE in this order."""
    scores = metadata["tokenizer.ggml.scores"]
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocabulary, key=lambda token: -scores[vocabulary[token]])
        for cut in range(1, min(len(token), 256))
        if token[:cut] in vocabulary and token[cut:] in vocabulary
    ]
    tokenizer = Tokenizer(BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    steps: list[Any] = [normalizers.Replace(" ", _SPACE)]
    back: list[Any] = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if metadata.get("tokenizer.ggml.add_space_prefix", True):
        steps.insert(0, normalizers.Prepend(_SPACE))
        back.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(steps), decoders.Sequence(back)
    return tokenizer
