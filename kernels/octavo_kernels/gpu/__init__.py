"""The ops as Triton kernels, for NVIDIA GPUs from sm_80 on.

Each op has a launcher: a function with the op's name and parameters, which returns the `Launch`es
for one bucket of tokens. `ops.TritonOps` runs them, or captures them in CUDA graphs.
"""
