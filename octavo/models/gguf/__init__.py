"""Reads GGUF files, llama.cpp's format, as if they were Hugging Face checkpoints.

    header      the file's metadata and its list of tensors
    model       the config.json that the metadata stands for, and the folder that holds it
    tokenizer   likewise, the tokenizer's files
    tensors     the tensors, under transformers' names and in transformers' order
    blocks      the quantised types, as the kernels' low-bit weights

Only the last two import torch.
"""
