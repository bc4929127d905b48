"""Image input: decodes images, and runs a model's vision tower through transformers.

The tower turns an image into embeddings, which the language model reads in the place of tokens.
"""
