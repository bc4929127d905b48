"""Where a model's files are: in a folder, or on the hub."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo.errors import StartupError, one_line
from octavo.models.formats import MODELOPT_FILE

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
TOKENIZER_FILES = [
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
]
SMALL_FILES = ["config.json", "generation_config.json", MODELOPT_FILE, INDEX, *TOKENIZER_FILES]


@dataclass(frozen=True)
class ModelSource:
    model: str
    revision: str | None = None
    download_dir: str | None = None
    local_files_only: bool = False

    def folder(self, progress: bool = False) -> Path:
        """A folder with the model's configuration and tokeniser."""
        folder = self._fetch(SMALL_FILES, progress)
        if not (folder / "config.json").is_file():
            raise StartupError(f"model {self.model!r} has no config.json")
        return folder

    def weight_files(self, progress: bool = False) -> list[Path]:
        index = self.folder() / INDEX
        names = [SINGLE]
        if index.is_file() and not index.with_name(SINGLE).is_file():  # transformers' order
            names = sorted(set(read_json(index).get("weight_map", {}).values()))
        folder = self._fetch(names, progress)
        for name in names:
            if not (folder / name).is_file():
                raise StartupError(f"model {self.model!r} lacks its weights file {name}")
        return [folder / name for name in names]

    def pinned(self) -> "ModelSource":
        """The same files, named so that a replica finds them wherever and whenever it starts."""
        folder = self.folder()
        if self._local().is_dir():
            return replace(self, model=str(folder.absolute()))
        download_dir = self.download_dir and str(Path(self.download_dir).expanduser().absolute())
        return replace(self, revision=folder.name, download_dir=download_dir)

    def _local(self) -> Path:
        return Path(self.model).expanduser()

    def _fetch(self, patterns: list[str], progress: bool) -> Path:
        if self._local().is_dir():
            return self._local()
        if self.model.startswith(("/", ".", "~")) or self._local().is_file():
            raise StartupError(f"model {self.model!r} is not a folder")
        import huggingface_hub
        from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

        (enable_progress_bars if progress else disable_progress_bars)()
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    self.model,
                    revision=self.revision,
                    cache_dir=self.download_dir,
                    local_files_only=self.local_files_only,
                    allow_patterns=patterns,
                )
            )
        except Exception as error:  # the hub's client raises those of its HTTP library too
            raise StartupError(
                f"model {self.model!r} is not a folder, and the hub did not give it: "
                + one_line(error)
            ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return value
