"""Runs the model: the only service that imports torch."""
