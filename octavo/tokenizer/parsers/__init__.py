"""Splits a streamed answer into reasoning, text and tool calls. Start at `output_parser`."""
