"""Triton kernels for NVIDIA and AMD GPUs, and the plans that launch them."""
