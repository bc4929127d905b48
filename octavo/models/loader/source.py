"""Where a model's files are: in a folder, or on the hub."""

import glob
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo.errors import StartupError, one_line
from octavo.models.quantization.formats import MODELOPT_FILE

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
_PICKLED = "pytorch_model.bin"
# What a package with code of its own has no use for.
_OTHER_FORMATS = ["*.onnx*", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite", "original/*"]


@dataclass(frozen=True)
class ModelSource:
    model: str
    revision: str | None = None
    download_dir: str | None = None
    local_files_only: bool = False
    trust_remote_code: bool = False
    onnx_file: str | None = None

    def folder(self, progress: bool = False) -> Path:
        """A folder with the model's configuration and tokeniser."""
        folder = self.fetch(SMALL_FILES + ["*.py"] * self.trust_remote_code, progress)
        if not (folder / "config.json").is_file():
            raise StartupError(f"model {self.model!r} has no config.json")
        return folder

    def weight_files(self, progress: bool = False) -> list[Path]:
        """Safetensors, else pickles. With `onnx_file`, that graph and then its external data."""
        if self.onnx_file:
            return self._onnx_files(self.onnx_file, progress)
        files = self._shards(SINGLE, progress) or self._shards(_PICKLED, progress)
        if not files:
            raise StartupError(
                f"model {self.model!r} lacks its weights file {SINGLE}; "
                "if it is an ONNX export, give --onnx-file"
            )
        if self.trust_remote_code:  # its code may read any file beside them
            pickles = ["pytorch_model*.bin"] * (files[0].suffix != ".bin")
            self.fetch(["*"], progress, _OTHER_FORMATS + pickles)
        return files

    def pinned(self, files: list[str] | None = None) -> "ModelSource":
        """The same files, named so that a replica finds them wherever and whenever it starts.

        What is no language model names the small `files` that it has.
        """
        folder = self.fetch(files) if files else self.folder()
        if self._local().is_dir():
            return replace(self, model=str(folder.absolute()))
        download_dir = self.download_dir and str(Path(self.download_dir).expanduser().absolute())
        return replace(self, revision=folder.name, download_dir=download_dir)

    def fetch(
        self, patterns: list[str], progress: bool = False, leaving: list[str] | None = None
    ) -> Path:
        """A folder with those of the model's files that match."""
        if self._local().is_dir():
            return self._local()
        if self.model.startswith(("/", ".", "~")) or self._local().is_file():
            raise StartupError(f"model {self.model!r} is not a folder")
        from huggingface_hub.errors import GatedRepoError
        from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

        from octavo.models.loader.hub import download

        (enable_progress_bars if progress else disable_progress_bars)()
        try:
            return download(
                self.model,
                patterns,
                leaving,
                self.revision,
                self.download_dir,
                self.local_files_only,
            )
        except Exception as error:  # the hub's client raises those of its HTTP library too
            if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
                raise StartupError(
                    f"model {self.model!r} is gated: accept its terms on its page on the hub, "
                    "and set HF_TOKEN to a token of that account"
                ) from error
            raise StartupError(
                f"model {self.model!r} is not a folder, and the hub did not give it: "
                + one_line(error)
            ) from error

    def _local(self) -> Path:
        return Path(self.model).expanduser()

    def _shards(self, single: str, progress: bool) -> list[Path]:
        """As in transformers, a single file wins over an index."""
        index = f"{single}.index.json"
        folder = self.fetch([single, index], progress)
        if (folder / single).is_file():
            return [folder / single]
        if not (folder / index).is_file():
            return []
        places = read_json(folder / index).get("weight_map")
        if not (places and isinstance(places, dict)):
            raise StartupError(f"{folder / index} lists no weights")
        names = sorted(set(map(str, places.values())))
        self.fetch(names, progress)
        for name in names:
            if not (folder / name).is_file():
                raise StartupError(f"model {self.model!r} lacks its weights file {name}")
        return [folder / name for name in names]

    def _onnx_files(self, given: str, progress: bool) -> list[Path]:
        stem = given.removesuffix(".onnx")
        for name in [stem] if "/" in stem else [f"onnx/{stem}", stem]:
            patterns = [glob.escape(name) + end for end in (".onnx", ".onnx[_.]data*", ".data")]
            folder = self.fetch(patterns, progress)
            if (folder / f"{name}.onnx").is_file():
                return [file for pattern in patterns for file in sorted(folder.glob(pattern))]
        place = stem if "/" in stem else f"onnx/{stem}"
        raise StartupError(f"onnx_file is {given!r}, but model {self.model!r} has no {place}.onnx")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read {path}: {one_line(error)}") from error
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return value
