"""Sets of kernels. Each implements `interface.Kernels`; `reference` is the specification."""
