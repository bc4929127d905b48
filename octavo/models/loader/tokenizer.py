"""Loads a model's tokenizer. Every stage that needs one gets it here."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from octavo.errors import StartupError, one_line, untrusted_code
from octavo.models.loader.source import read_json

if TYPE_CHECKING:
    from transformers import TokenizersBackend

_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "spiece.model"


def keep_torch_out() -> None:
    """Stops transformers from importing torch, which costs 3 s and 230 MB.

    Call it before `load_tokenizer`, in a process that runs no model.
    """
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> "TokenizersBackend":
    """Loads the tokenizer that `tokenizer.json` describes, with no padding or truncation.

    `AutoTokenizer` would keep only that file's vocabulary, and split text by the rules of a class
    that many models merely borrow. So it is used only for other formats and for remote code.
    """
    import transformers

    settings = read_json(folder / "tokenizer_config.json", optional=True)
    remote_code = trust_remote_code and "auto_map" in settings
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        raise StartupError(f"{folder} has no tokenizer.json")
    try:
        if (folder / "tokenizer.json").is_file() and "auto_map" not in settings:
            tokenizer = _load_tokenizer_json(folder, settings)
        else:
            # With no config given, it would run the model's code too, which needs torch.
            options = {"config": transformers.PreTrainedConfig()} if remote_code else {}
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=remote_code, **options
            )
    except Exception as error:  # `tokenizers` raises plain Exception
        if "trust_remote_code=True" in str(error):
            raise untrusted_code(f"the tokenizer in {folder}") from error
        raise StartupError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from error
    if not isinstance(tokenizer, transformers.TokenizersBackend):
        raise StartupError(f"the tokenizer {type(tokenizer).__name__} is not supported")
    if not remote_code and "auto_map" in settings and (folder / "tokenizer.json").is_file():
        tokenizer = _load_tokenizer_json(folder, settings)  # its code only copies a built-in class
    if not tokenizer.chat_template:  # a multimodal model may have only its processor's
        processors = read_json(folder / "chat_template.json", optional=True)
        tokenizer.chat_template = processors.get("chat_template")
    if isinstance(tokenizer.chat_template, str):  # an editor's BOM would go into every prompt
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _load_tokenizer_json(folder: Path, settings: dict[str, Any]) -> "TokenizersBackend":
    """Loads `tokenizer.json` as it was published. `settings` is tokenizer_config.json."""
    from tokenizers.normalizers import BertNormalizer
    from transformers import TokenizersBackend

    # Some of Mistral's files have a split pattern that the model was not trained with.
    # transformers knows which, but would also "repair" another vocabulary under that model_type.
    is_mistrals = b'"[INST]"' in (folder / "tokenizer.json").read_bytes()
    tokenizer = TokenizersBackend.from_pretrained(folder, fix_mistral_regex=is_mistrals)
    backend = tokenizer.backend_tokenizer
    if isinstance(backend.normalizer, BertNormalizer) and "do_lower_case" in settings:
        backend.normalizer.lowercase = bool(settings["do_lower_case"])
    # A tokenizer_config.json may leave these tokens to its class, so they come from config.json.
    config = read_json(folder / "config.json", optional=True)
    for name in ("bos_token", "eos_token"):
        token = config.get(f"{name}_id")
        if name not in settings and type(token) is int and token >= 0:
            setattr(tokenizer, name, getattr(tokenizer, name) or backend.id_to_token(token))
    return tokenizer
