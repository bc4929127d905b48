"""The fallback back ends: transformers and ONNX Runtime run models that have no native family."""
