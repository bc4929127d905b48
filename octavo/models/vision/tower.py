"""Runs a model's image processor and vision tower through transformers, without its language model.

Images go through the tower one at a time, so an image's embeddings do not depend on the load.
"""

import hashlib
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from octavo.errors import InternalError, StartupError, one_line
from octavo.models.vision.config import VISION_FAMILIES, VisionConfig
from octavo.models.vision.decoding import decode_image
from octavo.models.vision.family import Pixels
from octavo.models.vision.types import (
    ImageEmbeddings,
    ImageJob,
    ImageLayout,
    VectorType,
    invalid_image,
)

_UNUSED_MODULES = "audio_tower", "embed_audio"
_UNUSED_INPUTS = "pixel_attention_mask"  # it marks padding, and one image alone has none


class PreparedImage(NamedTuple):
    """An image as the tower reads it."""

    layout: ImageLayout
    pixels: Pixels
    content_hash: bytes

    @property
    def size(self) -> int:
        """Its memory, in bytes."""
        return sum(each.nbytes for each in self.pixels.values() if isinstance(each, Tensor))


class VisionTower:
    """One model's image processor and vision tower. `prepare` may run beside `embed`."""

    def __init__(self, config: VisionConfig, device: str = "cpu") -> None:
        self._family, self._device = VISION_FAMILIES[config.model_type], device
        is_fast = device == "cuda" or (_cpu_has_bfloat16() and not config.exact)
        self._dtype = torch.bfloat16 if is_fast else torch.float32
        config.source.weight_files()
        try:
            processor = getattr(transformers, self._family.processor)
            self._processor = processor.from_dict(dict(config.processor))
            self._model = self._load(config).to(device).eval()
        except Exception as error:  # transformers raises any kind
            raise StartupError(f"cannot load the vision tower: {one_line(error)[:500]}") from error

    def prepare(self, job: ImageJob) -> PreparedImage:
        """Decodes, resizes and normalises an image. Raises a `RequestError` if it is bad."""
        image, config = decode_image(job.data), self._model.config
        options = self._family.options(self._processor, config, job.low_detail)
        try:
            pixels = self._processor([image], return_tensors="pt", **options)
        except (ValueError, ZeroDivisionError) as error:  # as for an image that is only a line
            raise invalid_image(f"does not suit this model ({one_line(error)[:100]})") from None
        pixels.pop(_UNUSED_INPUTS, None)
        pixels["pixel_values"] = pixels["pixel_values"].to(self._dtype)
        content_hash = hashlib.sha256(job.data).digest()
        return PreparedImage(self._family.layout(pixels, config), dict(pixels), content_hash)

    @torch.inference_mode()
    def embed(self, image: PreparedImage) -> ImageEmbeddings:
        pixels = {
            name: value.to(self._device) if isinstance(value, Tensor) else value
            for name, value in image.pixels.items()
        }
        vectors = torch.cat(self._family.embed(self._model, pixels)).to(self._dtype).cpu()
        if len(vectors) != sum(image.layout.runs) or not vectors.isfinite().all():
            raise InternalError("The vision tower gave embeddings that the model cannot read.")
        data = vectors.view(torch.uint8).numpy().tobytes()
        # With the vectors in the hash, an encoder on another kind of machine, which rounds in its
        # own way, cannot make an answer depend on what the prefix cache holds.
        hashed = hashlib.sha256(image.content_hash + repr(image.layout).encode())
        hashed.update(data)
        dtype: VectorType = "float32" if self._dtype == torch.float32 else "bfloat16"
        return ImageEmbeddings(data, dtype, hashed.digest())

    def _load(self, config: VisionConfig) -> Any:
        """Loads the module that holds the tower and its projector, and reads no other weights."""
        folder = config.source.folder()
        hf_config = transformers.AutoConfig.from_pretrained(folder)
        vars(hf_config).pop("quantization_config", None)  # which as a rule leaves the tower out
        whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(hf_config)]
        unused = {self._family.language_model, *_UNUSED_MODULES}

        def initialize(model: Any, *arguments: Any, **options: Any) -> None:
            whole.__init__(model, *arguments, **options)
            model.lm_head, model.all_tied_weights_keys = None, {}
            for name in unused & dict(model.model.named_children()).keys():
                setattr(model.model, name, None)

        # transformers finds a checkpoint's older tensor names by the class's own name and module.
        members = {"__init__": initialize, "__module__": whole.__module__}
        reduced: Any = type(whole.__name__, (whole,), members)
        transformers.logging.set_verbosity_error()  # or it would list the weights that it skips
        transformers.logging.disable_progress_bar()
        model, report = reduced.from_pretrained(
            folder, config=hf_config, dtype=self._dtype, weights_only=True, output_loading_info=True
        )
        if missing := report["missing_keys"]:
            raise ValueError(f"the checkpoint lacks {min(missing)}, or has it quantised")
        own = tuple(f"model.{name}." for name, _ in model.model.named_children())
        if scales := [key for key in report["unexpected_keys"] if key.startswith(own)]:
            raise ValueError(f"it is quantised, as {min(scales)} shows")
        return model.model


def _cpu_has_bfloat16() -> bool:
    """Whether the CPU has instructions for bfloat16 matmuls. Emulated ones are slower."""
    return bool(torch.cpu._is_avx512_bf16_supported())
