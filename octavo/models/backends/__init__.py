"""The fallback backends: transformers and ONNX Runtime run models that have no native family."""
