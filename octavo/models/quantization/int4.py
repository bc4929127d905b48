"""`quantization: int4`: how wide each layer's codes are."""

import re

GROUP = 32  # inputs that share a scale
TABLE_BITS = 6  # of the embedding and the output layer, whose errors go straight into the logits
_LAYER_INDEX = re.compile(r"\.layers\.(\d+)\.")
# What makes queries, keys and values, or the inputs of a recurrent block.
_MIXER_INPUT = re.compile(r"\.(q|k|v|qkv|q_[ab]|kv_[ab]|in)_proj\w*$")
_DOWN = re.compile(r"\.(down_proj|w2)$")


def bits_of_layer(name: str, layers: int) -> int:
    """Returns the bits of a linear layer's codes, in a model of so many decoder layers.

    Two kinds of layer lose more than the others from rounding, and get more than four bits: the
    inputs of attention, and the MLP's last projection at either end of the model.
    """
    if _MIXER_INPUT.search(name):
        return 5
    if (found := _LAYER_INDEX.search(name)) and _DOWN.search(name):
        index = int(found[1])
        return 6 if min(index, layers - 1 - index) < layers / 8 else 4
    return 4
