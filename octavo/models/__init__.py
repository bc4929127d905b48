"""Model architectures and the loading of their checkpoints.

`registry` lists the native architectures, each of which is a file in `families/`. `config` parses
config.json through them, and `decoder` loads and runs them. Parsing imports no torch, because
processes that run no model parse configs too.
"""
