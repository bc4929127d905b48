"""A model with code and an FP8 runtime of its own. `save` makes a package with this file in it."""

import json
import shutil
from typing import ClassVar

import torch
from torch import nn
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast


class TinkerConfig(PreTrainedConfig):
    model_type = "tinker_moe"

    def __init__(self, vocab_size=301, hidden_size=48, experts=4, num_hidden_layers=2, **others):
        self.vocab_size, self.hidden_size, self.experts = vocab_size, hidden_size, experts
        self.num_hidden_layers, self.max_position_embeddings = num_hidden_layers, 256
        super().__init__(**others)


class Block(nn.Module):
    """Attention by hand, over a cache of plain tuples, and then the best two experts."""

    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.norm, self.qkv = nn.LayerNorm(size), nn.Linear(size, 3 * size)
        self.router = nn.Linear(size, config.experts)
        self.experts = nn.ModuleList(nn.Linear(size, size) for _ in range(config.experts))
        self.coding = False

    def forward(self, x, allowed, past):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, allowed)
        x = x + mixed.transpose(1, 2).flatten(2)
        if self.coding:
            weights, chosen = self.router(x).softmax(2).topk(2)
            for index, expert in enumerate(self.experts):
                share = (weights * (chosen == index)).sum(2, keepdim=True)
                x = x + share * expert(self.norm(x)).tanh()
        return x, (k, v)


class TinkerForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = TinkerConfig
    _no_split_modules: ClassVar = ["Block"]

    def __init__(self, config):
        super().__init__(config)
        self.tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.places = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.lm_head, self.calls = nn.Linear(config.hidden_size, config.vocab_size), []
        self.post_init()

    def get_input_embeddings(self):
        return self.tokens

    def set_coding_enabled(self, enabled):
        self.calls.append(f"set_coding_enabled({enabled})")
        for block in self.blocks:
            block.coding = enabled

    def enable_fast_fp8_serving(self):
        self.calls.append("enable_fast_fp8_serving()")
        experts = [expert for block in self.blocks for expert in block.experts]
        for expert in experts:
            expert.weight.data = expert.weight.to(torch.float8_e4m3fn).to(expert.weight.dtype)
        return {"calls": self.calls, "experts": len(experts), "format": torch.float8_e4m3fn}

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None):
        seen = past_key_values[0][0].shape[2] if past_key_values else 0
        keys = torch.arange(seen + input_ids.shape[1])
        allowed = keys <= keys[seen:, None]
        if attention_mask is not None:
            allowed = allowed & attention_mask[:, None, None].bool()
        positions = keys[seen:] if position_ids is None else position_ids
        x, presents = self.tokens(input_ids) + self.places(positions), []
        for index, block in enumerate(self.blocks):
            x, present = block(x, allowed, past_key_values and past_key_values[index])
            presents.append(present)
        return CausalLMOutputWithPast(logits=self.lm_head(x), past_key_values=tuple(presents))


def save(folder, **sizes):
    """Writes the package, and returns the model with its own runtime started."""
    torch.manual_seed(0)
    model = TinkerForCausalLM(TinkerConfig(**sizes)).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    shutil.copy(__file__, folder / "modeling_tinker.py")
    names = {"AutoConfig": "TinkerConfig", "AutoModelForCausalLM": "TinkerForCausalLM"}
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {role: f"modeling_tinker.{name}" for role, name in names.items()}
    (folder / "config.json").write_text(json.dumps(config))
    model.set_coding_enabled(True)
    model.enable_fast_fp8_serving()
    return model
