"""Each wire format translates its body into a GenerationRequest, and writes a Reply in its own shape."""
