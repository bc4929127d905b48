"""Reads config.json, with `hf_overrides` merged in."""
