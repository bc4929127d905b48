"""The native architectures. Each file holds a family's config, its layers and its tensor names.

Start with `llama.py`: every other family subclasses it and states only what differs.

These modules must import without torch, since processes that run no model parse configs. So they
import `layers/`, `forward_context` and the kernels inside methods, or only for type checking. The
exception is `layers.rope`, which needs no torch.
"""
