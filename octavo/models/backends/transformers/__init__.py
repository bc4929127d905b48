"""The transformers backend: any causal model that it loads, on our kernels where possible."""
