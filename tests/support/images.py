"""Drawn images, and small random multimodal models with their family's tokens and processor."""

import base64
import importlib
import io
import random
import struct
import sys
import zlib
from unittest import mock

import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from octavo.models.loader.source import ModelSource
from tests.support.families import QWEN_VISION, VISION, WRAPPERS, save_with_vision
from tests.support.real_models import SMOLVLM

COLOURS = "red", "blue", "green", "yellow", "black", "orange", "purple"


def draw(seed, size=(96, 64)):
    """Draws a few shapes and a number."""
    rng, (width, height) = random.Random(seed), size
    image = Image.new("RGB", size, rng.choice(["white", "lightgrey", "beige"]))
    pen = ImageDraw.Draw(image)
    for _ in range(1 + seed % 3):
        x, y = rng.randrange(width // 2), rng.randrange(height // 2)
        shape = rng.choice([pen.ellipse, pen.rectangle])
        shape((x, y, x + width // 3, y + height // 3), fill=rng.choice(COLOURS))
    pen.text((width * 0.6, height * 0.7), str(seed), fill="black", font_size=height // 4)
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(image, **detail):
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url, **detail}}


def about(*images, text="What is this?", **detail):
    """A user's message, in the form of OpenAI's chat."""
    parts = [image_part(image, **detail) for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def huge_png(side):
    """A whole, valid PNG of black pixels, made without holding them."""
    packer, row = zlib.compressobj(), bytes(1 + (side + 7) // 8)
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    chunks = b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), b"IDAT" + pixels, b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


_TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'PLACEHOLDER' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}\n{% endfor %}<assistant>"
)
_TILES = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TILES += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IDEFICS = {
    "tokens": {"image_token": "<image>"},
    "others": _TILES,
    "config": {"scale_factor": 2, "vision_config": VISION | {"patch_size": 7}},
    "images": {"size": {"longest_edge": 56}, "max_image_size": {"longest_edge": 28}},
    "processor": ("Idefics3", "Idefics3", {"image_seq_len": 4}),
}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"},
    "others": ["<|vision_start|>", "<|vision_end|>"],
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "config": {"vision_config": QWEN_VISION | {"depth": 2, "deepstack_visual_indexes": [0, 1]}},
    "images": {"patch_size": 2, "size": {"shortest_edge": 64, "longest_edge": 640}},
    "processor": ("Qwen3VL", "Qwen2VL", {}),
}
# By model type: the tokenizer's tokens, what differs in the config, the image processor's settings,
# and the names of the full processor and of the image processor, with the former's arguments.
VISION_MODELS = {
    "gemma3": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>"}
        | {"eoi_token": "<end_of_image>"},
        "placeholder": "<start_of_image>",
        "config": {"mm_tokens_per_image": 16, "vision_config": VISION | {"patch_size": 7}},
        "images": {"size": {"height": 28, "width": 28}},
        "processor": ("Gemma3", "Gemma3", {"image_seq_length": 16}),
    },
    "gemma4": {
        "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "others": ["<|video|>"],
        "config": {"vision_config": WRAPPERS["gemma4"][2] | {"patch_size": 2}},
        "images": {"patch_size": 2, "max_soft_tokens": 70},
        "processor": ("Gemma4", "Gemma4", {"feature_extractor": None, "video_processor": None}),
    },
    "idefics3": _IDEFICS,
    "mistral3": {
        "tokens": {"image_token": "[IMG]"},
        "others": ["[IMG_BREAK]", "[IMG_END]"],
        "config": {"vision_config": WRAPPERS["mistral3"][2] | {"patch_size": 4, "image_size": 40}},
        "images": {"patch_size": 4, "size": {"longest_edge": 40}},
        "processor": ("Pixtral", "Pixtral", {"patch_size": 4, "spatial_merge_size": 2}),
    },
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe"], _QWEN),
    "smolvlm": _IDEFICS | {"processor": ("Idefics3", "SmolVLM", {"image_seq_len": 4})},
}


def save_vision_model(folder, name, **saving):
    """Saves a whole multimodal model. Returns transformers' own, and its full processor."""
    own, letters = VISION_MODELS[name], sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<s>", "</s>", *letters])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([*own["tokens"].values(), *own.get("others", ())])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", **own["tokens"]
    )
    placeholder = own.get("placeholder", tokenizer.image_token)
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", placeholder)
    tokenizer.save_pretrained(folder)
    key = "image_token_index" if name in ("gemma3", "mistral3") else "image_token_id"
    model = save_with_vision(
        folder, name, own["config"] | {key: tokenizer.image_token_id}, **saving
    )
    for parameter_name, parameter in model.named_parameters():
        if parameter.ndim > 1 and not (
            "language_model" in parameter_name or "text_" in parameter_name
        ):
            parameter.data = torch.randn_like(parameter) * 0.2  # some start as zeros
    model.save_pretrained(folder, **saving)
    full, images, arguments = own["processor"]
    image_processor = getattr(transformers, f"{images}ImageProcessorPil")(**own["images"])
    image_processor.save_pretrained(folder)
    # Some also want a video processor, which needs torchvision.
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        processor = _full_processor(full)(
            image_processor=image_processor, tokenizer=tokenizer, **arguments
        )
    return model, processor


def _full_processor(name):
    if name != "Pixtral":
        return getattr(transformers, f"{name}Processor")
    # It imports one function from the image processor that needs torchvision. The other has it too.
    package = "transformers.models.pixtral"
    with_pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules.setdefault(f"{package}.image_processing_pixtral", with_pillow)
    with mock.patch("transformers.utils.import_utils.requires", lambda **_: lambda same: same):
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor


def prompt_of(processor, messages):
    """Renders messages in the form of OpenAI's chat with the model's template."""

    def converted(content):
        if isinstance(content, str):
            return content
        return [part if part["type"] == "text" else {"type": "image"} for part in content]

    messages = [message | {"content": converted(message["content"])} for message in messages]
    return processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


def inputs_of(processor, messages, images, **options):
    """What transformers' processor makes of such messages."""
    text = prompt_of(processor, messages)
    return processor(
        text=[text], images=[images], return_tensors="pt", add_special_tokens=False, **options
    )


def load_smolvlm(dtype=torch.float32):
    """Returns the real model as transformers loads it, and its processor."""
    folder = ModelSource(SMOLVLM).pinned().weight_files()[0].parent
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def greedy_answer(model, processor, messages, images, max_tokens, **options):
    inputs = inputs_of(processor, messages, images, **options)
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens)
    return processor.decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
