"""Which bytes each token stands for."""

import json
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from octavo.models.loader.tokenizer import load_tokenizer
from octavo.tokenizer.chat_formats import END_THINK, MARKERS, THINK

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Shown = Literal["none", "thoughts", "markers", "all"]  # of the special tokens
_SHOWN = {"none": (), "thoughts": (THINK, END_THINK), "markers": MARKERS}


def keep_torch_out() -> None:
    """For a process that runs no model. transformers imports torch if it can: 3 s and 230 MB."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}


class TokenBytes(dict[int, bytes]):
    """What each id adds to the text before it. Hidden and unknown ids add nothing."""

    def __init__(self, tokenizer: "Tokenizer", shown: Shown = "none") -> None:
        self._tokenizer = tokenizer
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        steps = {step.get("type") for step in decoder.get("decoders", [decoder])}
        self._alphabet = _byte_level_alphabet() if "ByteLevel" in steps else None
        self._byte_fallback = "ByteFallback" in steps
        for token, added in tokenizer.get_added_tokens_decoder().items():
            if added.special:
                visible = shown == "all" or added.content in _SHOWN[shown]
                self[token] = added.content.encode() if visible else b""

    def __missing__(self, token: int) -> bytes:
        self[token] = found = self._find(token)
        return found

    def _find(self, token: int) -> bytes:
        piece: str | None = self._tokenizer.id_to_token(token)
        if piece is None:
            return b""
        if self._alphabet:
            if self._alphabet.keys() >= set(piece):
                return bytes(self._alphabet[letter] for letter in piece)
            return piece.encode()
        if self._byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        if self._tokenizer.decoder is None:
            return f" {piece}".encode()
        # Decoded alone, a piece would lose its leading space.
        text: str = self._tokenizer.decoder.decode(["a", piece])
        return text.removeprefix("a").encode()


class GrammarVocabulary(TokenBytes):
    """The tokens as a grammar sees them, and how it should spell the text that it forces."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        tokenizer = load_tokenizer(folder, trust_remote_code).backend_tokenizer
        super().__init__(tokenizer, "markers")
        size = tokenizer.get_vocab_size()
        self._of_byte = {self[token][0]: token for token in range(size) if len(self[token]) == 1}

    def encode(self, text: bytes) -> list[int]:
        # At the start of a text, SentencePiece would add a space.
        for lead in ("", "\n"):
            words = lead + text.decode(errors="replace")
            ids: list[int] = self._tokenizer.encode(words, add_special_tokens=False).ids
            while ids and sum(len(self[token]) for token in ids) > len(text):
                del ids[0]
            if b"".join(self[token] for token in ids) == text:
                return ids
        # The text names a special token, or the tokeniser normalises it.
        return [self._of_byte[byte] for byte in text if byte in self._of_byte]
