"""Finds a model's files, in a local folder or on the Hugging Face Hub. Imports no torch."""

import fnmatch
import glob
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from octavo.errors import StartupError, as_startup_error, one_line
from octavo.models.gguf.header import SPLIT_NAME, part_names
from octavo.models.quantization.modelopt import MODELOPT_FILE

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
# What is read of a model before its weights.
SMALL_FILES = ["config.json", "generation_config.json", MODELOPT_FILE, INDEX, *TOKENIZER_FILES]
SMALL_FILES += ["preprocessor_config.json", "processor_config.json"]
_PICKLED = "pytorch_model.bin"
# With remote code the whole repository is downloaded, except for these.
_OTHER_FORMATS = ["*.onnx*", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite", "original/*"]
_TAGGED = re.compile(r"([\w.-]+/[\w.-]+):([\w./-]+)")  # a GGUF file on the hub: org/repo:Q4_K_M


@dataclass(frozen=True)
class ModelSource:
    """Says where a model is, and downloads its files when they are asked for.

    `model` is a folder, a hub id, a GGUF file, or a hub id with the tag of a GGUF file. The other
    fields are the settings of the same names.
    """

    model: str
    revision: str | None = None
    download_dir: str | None = None
    local_files_only: bool = False
    trust_remote_code: bool = False
    onnx_file: str | None = None

    @property
    def code_patterns(self) -> list[str]:
        """The patterns of the model's own code, which is downloaded only if it is trusted."""
        return ["*.py"] if self.trust_remote_code else []

    @property
    def is_gguf(self) -> bool:
        is_named_so = self.model.lower().endswith(".gguf") or _TAGGED.fullmatch(self.model)
        return bool(is_named_so) and not self._local().is_dir()

    def folder(self, progress: bool = False) -> Path:
        """Returns a folder with the model's configuration and tokenizer.

        It downloads no weights, unless those share a GGUF file with them.
        """
        if self.is_gguf:
            from octavo.models.gguf.model import model_folder

            return model_folder(self._gguf_files(progress))
        folder = self.fetch(SMALL_FILES + self.code_patterns, progress)
        if not (folder / "config.json").is_file():
            advice = "; of GGUF files, name one, as in FILE.gguf or org/repo:Q4_K_M"
            is_ggufs = "gguf" in self.model.lower() or any(folder.glob("*.gguf"))
            raise StartupError(
                f"model {self.model!r} has no config.json{advice if is_ggufs else ''}"
            )
        return folder

    def weight_files(self, progress: bool = False) -> list[Path]:
        """Returns the safetensors files, or the pickles if there are none.

        With `onnx_file`, it returns that graph and then its external data.
        """
        if self.is_gguf:
            return self._gguf_files(progress)
        if self.onnx_file:
            return self._onnx_files(self.onnx_file, progress)
        files = self._shards(SINGLE, progress) or self._shards(_PICKLED, progress)
        if not files:
            raise StartupError(
                f"model {self.model!r} lacks its weights file {SINGLE}; "
                "if it is an ONNX export, give --onnx-file"
            )
        if self.trust_remote_code:  # its code may read any file beside them
            pickles = [] if files[0].suffix == ".bin" else ["pytorch_model*.bin"]
            self.fetch(["*"], progress, _OTHER_FORMATS + pickles)
        return files

    def stored_weight_bytes(self) -> int | None:
        """Checks that the weights' files exist, with no download, and returns their size if known.

        Of a hub that gives no list, as when it is out of reach, nothing is known.
        """
        if self.is_gguf:
            return sum(file.stat().st_size for file in self.weight_files())
        folder, sizes = self.folder(), self._file_sizes()
        if self.onnx_file or sizes is None:
            return None
        names = [SINGLE] if SINGLE in sizes else self._shard_names(folder / INDEX)
        names = names or fnmatch.filter(sizes, "pytorch_model*.bin") or [SINGLE]
        if missing := [name for name in names if name not in sizes]:
            raise StartupError(f"model {self.model!r} lacks its weights file {missing[0]}")
        return sum(sizes[name] or 0 for name in names) or None

    def pinned(self, files: list[str] | None = None) -> "ModelSource":
        """Returns this source with an absolute path or a commit hash in place of what may change.

        A replica then finds the same files wherever and whenever it starts. For what is not a
        language model, such as a LoRA adapter, `files` names small files that it has.
        """
        folder = self.fetch(files) if files else self.folder()
        if self._local().exists():
            return replace(self, model=str(self._local().absolute()))
        download_dir = self.download_dir and str(Path(self.download_dir).expanduser().absolute())
        if self.is_gguf and (tagged := _TAGGED.fullmatch(self.model)):
            folder, names = self._fetch_gguf(tagged[1], tagged[2], False)
            model = f"{tagged[1]}:{names[0]}"
            return replace(self, model=model, revision=folder.name, download_dir=download_dir)
        return replace(self, revision=folder.name, download_dir=download_dir)

    def fetch(
        self, patterns: list[str], progress: bool = False, ignore: list[str] | None = None
    ) -> Path:
        """Returns a folder that has the model's files that match `patterns` but not `ignore`.

        A local model's own folder is returned as it is.
        """
        if self._local().is_dir():
            return self._local()
        if self.model.startswith(("/", ".", "~")) or self._local().is_file():
            raise StartupError(f"model {self.model!r} is not a folder")
        # Imported here, so that a local model never needs the hub's client.
        from huggingface_hub.errors import GatedRepoError
        from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

        from octavo.models.loader.hub import download

        (enable_progress_bars if progress else disable_progress_bars)()
        try:
            return download(self, patterns, ignore)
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

    def _gguf_files(self, progress: bool) -> list[Path]:
        """Returns a GGUF file, or all parts of a split one."""
        if not self._local().exists() and (tagged := _TAGGED.fullmatch(self.model)):
            folder, names = self._fetch_gguf(tagged[1], tagged[2], progress)
        else:
            folder, names = self._local().parent, part_names(self._local().name)
        for name in names:
            if not (folder / name).is_file():
                raise StartupError(f"model {self.model!r} lacks the file {folder / name}")
        return [folder / name for name in names]

    def _fetch_gguf(self, repository: str, tag: str, progress: bool) -> tuple[Path, list[str]]:
        """Downloads the GGUF file that a tag or a name picks. Returns its parts' names too."""
        source = replace(self, model=repository)
        if not tag.endswith(".gguf"):
            if (listed := source._file_sizes()) is None:  # offline, what is in the cache counts
                cached = replace(source, local_files_only=True).fetch([])
                listed = {str(file.relative_to(cached)): None for file in cached.rglob("*.gguf")}
            tag = _tagged_file(repository, tag, list(listed))
        names = part_names(tag)
        return source.fetch(list(map(glob.escape, names)), progress), names

    def _file_sizes(self) -> dict[str, int | None] | None:
        if (folder := self._local()).is_dir():
            files = (file for file in folder.rglob("*") if file.is_file())
            return {str(file.relative_to(folder)): file.stat().st_size for file in files}
        from octavo.models.loader.hub import list_files

        try:
            return None if self.local_files_only else list_files(self)
        except Exception:  # the error's type depends on the HTTP library
            return None

    @staticmethod
    def _shard_names(index: Path) -> list[str]:
        """Returns the files that an index lists, or none if there is no index."""
        if not index.is_file():
            return []
        weight_map = read_json(index).get("weight_map")
        if not (weight_map and isinstance(weight_map, dict)):
            raise StartupError(f"{index} lists no weights")
        return sorted(set(map(str, weight_map.values())))

    def _shards(self, single: str, progress: bool) -> list[Path]:
        """Returns the file `single`, or else the shards that its index lists, or else nothing.

        As in transformers, a single file wins over an index.
        """
        index = f"{single}.index.json"
        folder = self.fetch([single, index], progress)
        if (folder / single).is_file():
            return [folder / single]
        if not (names := self._shard_names(folder / index)):
            return []
        self.fetch(names, progress)
        for name in names:
            if not (folder / name).is_file():
                raise StartupError(f"model {self.model!r} lacks its weights file {name}")
        return [folder / name for name in names]

    def _onnx_files(self, given: str, progress: bool) -> list[Path]:
        """Returns a graph and its external data. A bare name is looked for under onnx/ first."""
        stem = given.removesuffix(".onnx")
        first = stem if "/" in stem else f"onnx/{stem}"
        for name in [stem] if stem == first else [first, stem]:
            patterns = [glob.escape(name) + end for end in (".onnx", ".onnx[_.]data*", ".data")]
            folder = self.fetch(patterns, progress)
            if (folder / f"{name}.onnx").is_file():
                return [file for pattern in patterns for file in sorted(folder.glob(pattern))]
        raise StartupError(f"onnx_file is {given!r}, but model {self.model!r} has no {first}.onnx")


def _tagged_file(repository: str, tag: str, names: list[str]) -> str:
    """Returns the GGUF file whose name ends in the tag. Of several it takes the shortest name."""
    stems = {
        name: SPLIT_NAME.sub("", name).removesuffix(".gguf")
        for name in sorted(names)
        if name.endswith(".gguf") and "mmproj" not in name.lower()  # a vision encoder
    }
    ending = re.compile(rf"(^|[-_./]){re.escape(tag)}$", re.IGNORECASE)
    if not (matching := [name for name, stem in stems.items() if ending.search(stem)]):
        others = ", ".join(sorted({re.split("[-./]", stem)[-1] for stem in stems.values()}))
        raise StartupError(f"{repository} has no GGUF file for {tag}; it has: {others or 'none'}")
    return min(matching, key=lambda name: len(stems[name]))


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    """Reads a JSON object. Any failure is a `StartupError` that names the file.

    An `optional` file that does not exist counts as an empty object.
    """
    if optional and not path.is_file():
        return {}
    with as_startup_error(f"cannot read {path}", OSError, ValueError):
        value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise StartupError(f"{path} does not hold a JSON object")
    return value
