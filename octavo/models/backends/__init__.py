"""Models that transformers or ONNX Runtime runs, for want of a native family."""
