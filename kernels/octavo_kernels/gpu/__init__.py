"""The ops as Triton kernels, for NVIDIA GPUs from sm_80 on."""
