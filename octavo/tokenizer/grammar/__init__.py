"""Compiles JSON schemas and tool definitions into llguidance grammars."""
