"""Lists the families that take images, and finds whether a model has what that needs."""

from dataclasses import dataclass
from typing import Any

from octavo.models.loader.source import ModelSource, read_json
from octavo.models.vision.families import gemma, idefics3, mistral3, qwen
from octavo.models.vision.family import VisionFamily

VISION_FAMILIES: dict[str, VisionFamily] = {
    "gemma3": gemma.Gemma3(),
    "gemma4": gemma.Gemma4(),
    "idefics3": idefics3.Idefics3(),
    "mistral3": mistral3.Mistral3(),
    "qwen3_5": qwen.Qwen35(),
    "qwen3_5_moe": qwen.Qwen35(),
    "qwen3_vl": qwen.Qwen3Vl(),
    "qwen3_vl_moe": qwen.Qwen3Vl(),
    "smolvlm": idefics3.SmolVlm(),
}


@dataclass(frozen=True)
class VisionConfig:
    """What a vision encoder is built from."""

    source: ModelSource
    model_type: str
    processor: dict[str, Any]  # the image processor's settings, as the model's files give them
    exact: bool  # whether a CPU must compute in float32, even if it has faster bfloat16


def read_vision_config(source: ModelSource, exact: bool) -> VisionConfig | None:
    """Returns None if the model has no vision tower that octavo knows, or no image processor."""
    folder = source.folder()
    raw = read_json(folder / "config.json")
    if raw["model_type"] not in VISION_FAMILIES or not raw.get("vision_config"):
        return None
    processor = read_json(folder / "processor_config.json", optional=True).get("image_processor")
    processor = processor or read_json(folder / "preprocessor_config.json", optional=True)
    return VisionConfig(source, raw["model_type"], processor, exact) if processor else None
