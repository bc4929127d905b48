"""A language-model server that runs as a Ray Serve graph, and a library with the same engine."""

import importlib

__version__ = "0.4.0"

# Each is imported on first use, so that `import octavo` is quick. __init__.pyi has their types.
_MODULES = {
    "LLM": "library.llm",
    "LLMPredictor": "library.predictor",
    **dict.fromkeys(["SamplingParams", "StructuredOutputsParams", "LoRARequest"], "library.params"),
    **dict.fromkeys(["RequestOutput", "CompletionOutput", "Logprob"], "library.outputs"),
    **dict.fromkeys(["RequestError", "StartupError"], "errors"),
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"octavo.{_MODULES[name]}"), name)
