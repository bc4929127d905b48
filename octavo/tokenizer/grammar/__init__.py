"""Compiles structured output and tool definitions into llguidance grammars. Start at `compiler`.

The engine applies a grammar, as a mask on the logits, in `engine/sample/structured_output.py`.
"""
