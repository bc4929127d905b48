"""Reads config.json: merges `hf_overrides` into it, and checks its keys and values."""
