"""Runs the model one step at a time, from a batch to its sampled tokens."""
