"""Any causal model that transformers can load, with as much of it as possible on our kernels."""
