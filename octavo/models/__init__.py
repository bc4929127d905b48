"""Architectures and their checkpoints. `config` and what it imports do without torch."""
