"""The devices that Triton's kernels run on, with their streams, graphs and events."""
