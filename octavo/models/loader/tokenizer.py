"""Loads a model's tokeniser. Every stage that needs one gets it here."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.errors import StartupError, one_line
from octavo.models.loader.source import read_json

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> "TokenizersBackend":
    """Gives the tokeniser that `tokenizer.json` describes, with no padding or truncation.

    `AutoTokenizer` would keep only that file's vocabulary, and split text by the rules of a class
    that many models merely borrow. So it loads only other formats and a model's own code.
    """
    import transformers

    described = _read_if_there(folder / "tokenizer_config.json")
    own_code = trust_remote_code and "auto_map" in described
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        raise StartupError(f"{folder} has no tokenizer.json")
    try:
        if (folder / "tokenizer.json").is_file() and "auto_map" not in described:
            tokenizer = _load_published(folder, described)
        else:
            # With no config given, it would run the model's code too, which needs torch.
            options = {"config": transformers.PreTrainedConfig()} if own_code else {}
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=own_code, **options
            )
    except Exception as error:  # `tokenizers` raises plain Exception
        if "trust_remote_code=True" in str(error):
            raise StartupError(
                f"the tokeniser in {folder} runs code of its own: "
                "read it, and if you trust it, give --trust-remote-code"
            ) from error
        raise StartupError(f"cannot load the tokeniser in {folder}: {one_line(error)}") from error
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise StartupError(f"the tokeniser {type(tokenizer).__name__} is not supported")
    if not own_code and "auto_map" in described and (folder / "tokenizer.json").is_file():
        tokenizer = _load_published(folder, described)  # its code only copies a built-in class
    if isinstance(tokenizer.chat_template, str):  # an editor's BOM would go into every prompt
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _load_published(folder: Path, described: dict[str, Any]) -> "TokenizersBackend":
    from tokenizers.normalizers import BertNormalizer
    from transformers import TokenizersBackend

    # Some of Mistral's files have a split pattern that the model was not trained with.
    # transformers knows which, but would also "repair" another vocabulary under that model_type.
    is_mistrals = b'"[INST]"' in (folder / "tokenizer.json").read_bytes()
    tokenizer = TokenizersBackend.from_pretrained(folder, fix_mistral_regex=is_mistrals)
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.normalizer, BertNormalizer) and "do_lower_case" in described:
        backend.normalizer.lowercase = bool(described["do_lower_case"])
    # A tokenizer_config.json may leave these to its class.
    config = _read_if_there(folder / "config.json")
    for name in ("bos_token", "eos_token"):
        if name not in described and type(token := config.get(f"{name}_id")) is int and token >= 0:
            setattr(tokenizer, name, getattr(tokenizer, name) or backend.id_to_token(token))
    return tokenizer


def _read_if_there(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}
