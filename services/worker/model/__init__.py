"""The decoder, its layers and its KV cache, with their parallel forms."""
