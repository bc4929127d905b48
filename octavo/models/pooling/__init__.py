"""Pooling models, which give one result for a whole input: embedding models and rerankers."""
