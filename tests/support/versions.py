"""Other versions of a small model's weights, and adapters for it."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def save_trained(base, folder, seed=1, **replaced):
    """Copies a model with noise on every weight, and with any `replaced` tensors or none."""
    shutil.copytree(base, folder)
    seeded, tensors = torch.Generator().manual_seed(seed), load_file(base / "model.safetensors")
    for name, tensor in tensors.items():
        if not name.endswith("layer_scalar"):  # a buffer, which training leaves alone
            tensors[name] = tensor + 0.05 * torch.randn(tensor.shape, generator=seeded)
    kept = {name: each for name, each in (tensors | replaced).items() if each is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
    return folder


def save_lora(base, folder, seed=1, rank=4):
    """Saves a random adapter for the attention and MLP layers of a Llama."""
    seeded, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in load_file(base / "model.safetensors").items():
        if name.endswith("_proj.weight"):
            stem, (outputs, inputs) = f"base_model.model.{name[:-7]}", weight.shape
            tensors[f"{stem}.lora_A.weight"] = torch.randn(rank, inputs, generator=seeded) / 6
            tensors[f"{stem}.lora_B.weight"] = torch.randn(outputs, rank, generator=seeded) / 6
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": rank}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder
