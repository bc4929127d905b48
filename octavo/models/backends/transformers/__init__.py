"""The transformers back end: any causal model that it loads, on our kernels where possible."""
