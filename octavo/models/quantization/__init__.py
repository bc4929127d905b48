"""Weight formats: the kinds of quantised checkpoint that the native backend loads.

Each format is one module, listed in `registry.py`. `weight_format.py` says what such a module
provides, and `export.py` writes a checkpoint for `octavo quantize`.
"""
