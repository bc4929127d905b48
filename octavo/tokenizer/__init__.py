"""Turns prompts into token ids, and generated ids into text, reasoning and tool calls.

On the way in, `tokenizer_pool` runs `tokenizer`, which renders the chat template, and `grammar/`
compiles the grammar for structured output and tool calls. On the way out, `detokenizer` makes text,
`stop_strings` ends it, and `parsers/` splits it. `chat_formats` says how each model marks its
reasoning and tool calls.
"""
