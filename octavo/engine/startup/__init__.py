"""Builds an engine: chooses the backend, loads the model and sizes the KV cache."""
