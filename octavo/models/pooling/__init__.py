"""Embedding (pooling) models in sentence-transformers' layout."""
