"""Builds an engine: chooses the back end, loads the model and sizes the KV cache."""
