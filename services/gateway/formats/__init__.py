"""The wire formats. Each translates its body into an Inference, and writes a Reply in its own shape."""
