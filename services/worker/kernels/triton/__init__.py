"""Triton kernels for NVIDIA GPUs. `operators.TritonKernels` is the set; `families` loads without torch."""
