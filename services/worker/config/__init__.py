"""All that is decided before a weight loads. Importing any of it loads no torch."""
