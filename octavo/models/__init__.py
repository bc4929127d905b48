"""Architectures and their checkpoints. Only `llama` and `checkpoint` import torch."""
