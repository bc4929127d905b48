"""Loads a model through transformers, and refuses one that it would fill in with noise."""

import contextlib
import copy
import json
import logging
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

from octavo.errors import StartupError, one_line
from octavo.models.hf_config.overrides import merge_overrides, read_config_json

logger = logging.getLogger(__name__)


def read_pretrained_config(folder: Path, overrides: Mapping[str, Any], remote_code: bool) -> Any:
    raw = read_config_json(folder, overrides)
    if not remote_code and raw["model_type"] not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"neither octavo nor transformers {transformers.__version__} knows the model_type "
            f"{raw['model_type']!r}: a newer transformers may"
        )
    with _one_line("config.json"):
        if overrides and not remote_code:
            config = _config_from(raw)
        else:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=remote_code)
        if overrides and remote_code:  # its class is found only beside the stored config.json
            stated, _ = transformers.PreTrainedConfig.get_config_dict(folder)
            config = type(config).from_dict(merge_overrides(stated, overrides))
    # A text model's layers lack the names that they had beside a vision tower.
    given = getattr(config, "quantization_config", None)
    if isinstance(given, dict) and (skipped := given.get("llm_int8_skip_modules")):
        given["llm_int8_skip_modules"] = skipped + [
            n.replace("language_model.", "") for n in skipped
        ]
    if not remote_code and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise StartupError(f"transformers has no causal language model for {config.model_type!r}")
    return config


def load_pretrained(
    folder: Path,
    config: Any,
    remote_code: bool,
    dtype: torch.dtype,
    device: str,
    bitsandbytes: str | None,
) -> Any:
    """A model that is to be quantised here stays on the host. `bitsandbytes` is a form to make."""
    options: dict[str, Any] = {}
    if bitsandbytes:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_8bit=bitsandbytes == "bnb-int8",
            load_in_4bit=bitsandbytes != "bnb-int8",
            bnb_4bit_quant_type="fp4" if bitsandbytes == "fp4" else "nf4",
        )
    # transformers would skip a method that it does not know. A package's own code may know it.
    method = stored_method(config)
    if method and not remote_code and method not in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING):
        raise StartupError(f"neither octavo nor transformers knows the quantisation {method!r}")
    if bitsandbytes or method:
        options["device_map"] = {"": device}
    with _one_line("the model"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            trust_remote_code=remote_code,
            weights_only=True,
            ignore_mismatched_sizes=True,  # so that the error below can name the tensor
            output_loading_info=True,
            **options,
        )
    model, found = loaded if isinstance(loaded, tuple) else (loaded, {})  # own code may not report
    if missing := found.get("missing_keys"):
        raise StartupError(f"the checkpoint lacks {min(missing)}")
    if mismatched := found.get("mismatched_keys"):
        name, stored, wanted = min(mismatched)
        raise StartupError(
            f"the checkpoint's {name} is {list(stored)}, but config.json calls for {list(wanted)}"
        )
    if unused := found.get("unexpected_keys"):
        if name := _extra_layer(unused, model):
            raise StartupError(f"the checkpoint has {name}, which config.json has no use for")
        logger.warning("the model has no use for %d tensors, such as %s", len(unused), min(unused))
    if remote_code:
        _restore_buffers(model, dtype)
    return model.eval().requires_grad_(False)


def stored_method(config: Any) -> str | None:
    """Of a checkpoint that is quantised already."""
    given = getattr(config, "quantization_config", None)
    given = given if given is None or isinstance(given, dict) else given.to_dict()
    method = given and given.get("quant_method", "bitsandbytes")
    return str(getattr(method, "value", method)) if method else None


def has_own_runtime(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("set_coding_enabled", "enable_fast_fp8_serving"))


def start_own_runtime(model: Any) -> Any:
    """Its report, as JSON values."""
    try:
        model.set_coding_enabled(True)
        report = model.enable_fast_fp8_serving()
    except Exception as error:  # it is the model's code
        raise StartupError(f"the model's own FP8 runtime failed: {one_line(error)}") from error
    return _plain(report)


def prepare_bitsandbytes(model: Any, dtype: torch.dtype) -> None:
    # Its 8-bit layer warns at every call whose input is not float16.
    logging.getLogger("bitsandbytes.autograd._functions").setLevel(logging.ERROR)
    for module in model.modules():
        if hasattr(module, "compute_type_is_set"):
            module.compute_dtype, module.compute_type_is_set = dtype, True
            if (
                module.out_features % 32 or module.in_features % 64
            ):  # which its fast CPU kernel refuses
                module.support_avx512bf16_for_cpu = False


def require_finite(model: Any) -> None:
    for name, tensor in model.named_parameters():
        if not hasattr(tensor, "quant_state") and not tensor.isfinite().all():
            raise StartupError(f"the checkpoint's {name} holds NaN or infinity")


def _config_from(raw: dict[str, Any]) -> Any:
    """Reads it as a file, since only then does transformers choose the class and decode floats."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(raw))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _restore_buffers(model: Any, dtype: torch.dtype) -> None:
    """transformers 5 leaves noise in those that older code computes and the checkpoint lacks."""
    import accelerate

    places = [(p, n) for p, each in model.named_modules() for n in each._non_persistent_buffers_set]
    if not places:
        return
    with _one_line("the model's buffers"), accelerate.init_empty_weights(include_buffers=False):
        fresh = dict(
            type(model)._from_config(copy.deepcopy(model.config), dtype=dtype).named_modules()
        )
    for place, name in places:
        module, made = model.get_submodule(place), getattr(fresh.get(place), name, None)
        if made is not None and not made.is_meta and (loaded := getattr(module, name)) is not None:
            setattr(module, name, made.to(loaded.device))


def _extra_layer(unused: set[str], model: Any) -> str | None:
    """A tensor that shows a model cut short, or scales that nothing applies."""
    lists = [n for n, m in model.named_modules() if isinstance(m, torch.nn.ModuleList) and len(m)]
    # Layers that predict further tokens are numbered after the last one.
    drafts = getattr(model.config.get_text_config(), "num_nextn_predict_layers", None)
    for name in sorted(unused):
        if name.endswith((".weight_scale", ".weight_scale_inv")):
            return name
        for stack in () if drafts else lists:
            index = name.removeprefix(f"{stack}.").partition(".")[0]
            if index.isdigit() and int(index) >= len(model.get_submodule(stack)):
                return name
    return None


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    try:
        return json.loads(json.dumps(value, allow_nan=False))
    except (TypeError, ValueError):
        return str(value)


@contextlib.contextmanager
def _one_line(what: str) -> Iterator[None]:
    """transformers would also print a table of the tensors."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's code may raise anything
        raise StartupError(f"transformers cannot load {what}: {one_line(error)}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
