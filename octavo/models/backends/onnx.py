"""The ONNX Runtime backend: runs an exported decoder. The graph's inputs say what its cache is."""

import mmap
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from octavo.errors import StartupError, as_startup_error, one_line

_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}
# ONNX Runtime's name of each type, with the torch type and its number in ONNX.
_TYPES = {
    "tensor(float)": (torch.float32, 1),
    "tensor(int32)": (torch.int32, 6),
    "tensor(int64)": (torch.int64, 7),
    "tensor(bool)": (torch.bool, 9),
    "tensor(float16)": (torch.float16, 10),
    "tensor(bfloat16)": (torch.bfloat16, 16),
}
# The inputs that can be fed besides the cache, with the numbers of dimensions that each may have.
_INPUTS = {
    "input_ids": (2,),
    "attention_mask": (2,),
    "position_ids": (2,),
    "num_logits_to_keep": (0, 1),
    "use_cache_branch": (0, 1),
}
_KV = "past_key_values"


class OnnxModel:
    """An `OwnCacheModel` on an ONNX Runtime session.

    `files` are the graph and then its external data, and `config` is config.json. The cache is a
    dict from the names of the graph's past_* inputs to tensors.
    """

    def __init__(self, files: list[Path], config: dict[str, Any], device: str, threads: int):
        graph = files[0]
        self._session, self._mapped = _open_session(files, device, threads)
        self.provider: str = self._session.get_providers()[0]
        self.device = torch.empty(0, device=device).device  # with its index
        self.weight_bytes = sum(file.stat().st_size for file in files)
        self._inputs = {given.name: given for given in self._session.get_inputs()}
        pasts = [given for name, given in self._inputs.items() if name.startswith("past_")]
        try:
            _check_inputs(list(self._inputs.values()))
            outputs = {output.name for output in self._session.get_outputs()}
            self._presents = _present_names([past.name for past in pasts], outputs)
            text = config | (config.get("text_config") or {})
            self._shapes = {past.name: _empty_cache_shape(past, text) for past in pasts}
        except ValueError as error:
            raise StartupError(f"{graph} {error}") from None
        kind = next((past for past in pasts if past.name.startswith(_KV)), pasts[0]).type
        self.dtype = str(_TYPES[kind][0]).removeprefix("torch.")
        # ONNX Runtime refuses the null address that torch gives an empty tensor.
        self._placeholder = torch.zeros(1, device=self.device)
        # Run one token now, so that a graph that cannot run fails at start.
        one = torch.ones(1, 1, dtype=torch.int64, device=self.device)
        with as_startup_error(f"{graph} fails on its first token", Exception):
            self(one - 1, one - 1, one, None, 1)

    def __call__(
        self, ids: Tensor, positions: Tensor, mask: Tensor, cache: Any, keep: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        values = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        for name, value in ("num_logits_to_keep", keep), ("use_cache_branch", cache is not None):
            if name in self._inputs:
                values[name] = torch.full([1] * len(self._inputs[name].shape), value)
        values |= cache or {
            name: torch.zeros(len(ids), *shape, device=self.device)
            for name, shape in self._shapes.items()
        }
        logits, *presents = self._run(values)
        # A view would keep a whole prompt's logits alive.
        logits = logits[:, -keep:].to(torch.float32, copy=logits.shape[1] > keep)
        return logits, dict(zip(self._shapes, presents, strict=True))

    def _run(self, values: dict[str, Tensor]) -> list[Tensor]:
        """Runs the graph, and returns the logits and then the new cache's tensors.

        Tensors are bound by address, so a cache stays on its device.
        """
        binding, alive = self._session.io_binding(), []  # the tensors must outlive the run
        for name, given in self._inputs.items():
            dtype, number = _TYPES[given.type]
            value = values[name].to(dtype).contiguous()
            alive.append(value)
            place, address = value.device, value.data_ptr() or self._placeholder.data_ptr()
            binding.bind_input(name, place.type, place.index or 0, number, value.shape, address)
        for name in "logits", *self._presents:
            binding.bind_output(name, self.device.type, self.device.index or 0)
        if self.device.type == "cuda":  # ONNX Runtime has a stream of its own
            torch.cuda.synchronize(self.device)
        self._session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        outputs = binding.get_outputs_as_ortvaluevector()
        return [from_dlpack(outputs.dlpack_at(index)) for index in range(len(outputs))]


def _open_session(files: list[Path], device: str, threads: int) -> tuple[Any, list[mmap.mmap]]:
    """Returns an inference session, and the memory maps that must outlive it."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or its import starts an uploader
    try:
        import onnxruntime
    except ImportError as error:
        raise StartupError(
            f"onnx_file needs ONNX Runtime: pip install 'octavo[onnx]' ({one_line(error)})"
        ) from error
    (graph, *data), provider = files, _PROVIDERS[device]
    if provider not in onnxruntime.get_available_providers():
        raise StartupError(
            f"the installed onnxruntime has no {provider}: "
            "install onnxruntime-gpu in its place, or give --device cpu"
        )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Ray needs the cores
    options.add_session_config_entry("session.inter_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # it keeps a plan for each shape, and every step's is new
    options.log_severity_level = 4  # what it would log as an error, it also raises
    providers = [(provider, {"device_id": torch.cuda.current_device()} if device == "cuda" else {})]
    start = partial(onnxruntime.InferenceSession, graph, options, providers, enable_fallback=0)
    with as_startup_error(f"cannot load {graph}", Exception):  # its errors share no other base
        try:
            session, mapped = start(), []
        except Exception as error:
            # ONNX Runtime follows no symlink out of the graph's folder, and the hub's cache
            # consists of such links.
            if "escapes" not in str(error) or not any(file.is_symlink() for file in data):
                raise
            mapped = _map_external_data(options, data)
            session = start()
    if session.get_providers()[0] != provider:
        raise StartupError(
            f"onnxruntime could not start its {provider}: "
            "install the CUDA and cuDNN that it was built for, or give --device cpu"
        )
    return session, mapped


def _map_external_data(options: Any, data: list[Path]) -> list[mmap.mmap]:
    """Gives ONNX Runtime the external data files as memory maps, and returns those maps."""
    maps = []
    for file in data:
        with file.open("rb") as opened:
            maps.append(mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_COPY))
    names = [file.name for file in data]
    options.add_external_initializers_from_files_in_memory(names, maps, list(map(len, maps)))
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    return maps


def _check_inputs(inputs: list[Any]) -> None:
    """Raises `ValueError` unless the graph takes input_ids, and only inputs that can be fed."""
    for given in inputs:
        name, rank = given.name, len(given.shape)
        if name not in _INPUTS and not name.startswith("past_"):
            raise ValueError(f"asks for {name}; only {', '.join(_INPUTS)} and past_* can be fed")
        if given.type not in _TYPES or rank not in _INPUTS.get(name, range(2, 6)):
            raise ValueError(f"asks for {name} as a {given.type} of rank {rank}, which is not fed")
    if all(given.name != "input_ids" for given in inputs):
        raise ValueError("takes no input_ids")


def _present_names(pasts: list[str], outputs: set[str]) -> list[str]:
    """Returns the name of the output that holds the next value of each past_* input."""
    if "logits" not in outputs:
        raise ValueError("gives no logits")
    if not pasts:
        raise ValueError("takes no cache: choose an export with past_key_values inputs")
    presents = []
    for past in pasts:
        plain = past.replace("past", "present", 1)
        short = plain.replace("present_key_values", "present")
        if not outputs & {plain, short}:
            raise ValueError(f"takes {past} but gives no {short}")
        presents.append(short if short in outputs else plain)
    return presents


def _empty_cache_shape(past: Any, config: dict[str, Any]) -> list[int]:
    """Returns a past_* input's shape for one row before any token, without the batch dimension.

    Keys and values have a length of 0, and recurrent states have their full size.
    """
    kind, sizes = past.name.partition(".")[0], past.shape[1:]
    unknown = [axis for axis, size in enumerate(sizes) if not isinstance(size, int)]
    if kind == _KV and not unknown:
        raise ValueError(f"fixes the length of {past.name}: choose an export whose cache grows")
    # Where keys or values have only one open size, it is their length.
    stated = [0] * len(sizes) if kind == _KV and len(unknown) == 1 else _config_shape(kind, config)
    shape = []
    for axis, size in enumerate(sizes):
        found = stated[axis] if axis in unknown and len(stated) == len(sizes) else size
        if not isinstance(found, int):
            raise ValueError(
                f"leaves dimension {axis + 1} of {past.name} open ({size}), "
                "and config.json does not give it"
            )
        shape.append(found)
    return shape


def _config_shape(kind: str, config: dict[str, Any]) -> list[int | None]:
    """Returns the sizes that config.json gives for a kind of cache, with None for any it lacks."""

    def size(*keys: str) -> int | None:
        return next((int(config[key]) for key in keys if config.get(key)), None)

    hidden, heads = size("hidden_size", "n_embd"), size("num_attention_heads", "n_head")
    if kind == _KV:
        width = size("head_dim") or (hidden and heads and hidden // heads)
        return [size("num_key_value_heads") or heads, 0, width]
    if kind == "past_conv" and "conv_L_cache" in config:  # LFM2
        return [hidden, size("conv_L_cache")]
    heads, width, state = size("mamba_n_heads"), size("mamba_d_head"), size("mamba_d_state")
    inner = size("mamba_d_ssm") or (hidden and hidden * (size("mamba_expand") or 0)) or None
    if kind == "past_conv":
        channels = inner and state and inner + 2 * (size("mamba_n_groups") or 1) * state
        return [channels, size("mamba_d_conv")]
    if kind == "past_ssm":
        return [heads, width or (inner and heads and inner // heads), state]
    return []
