"""What a worker does only with the Triton kernels. `probe` loads without torch."""
