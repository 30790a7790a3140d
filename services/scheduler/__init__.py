"""Decides which token rows run in each step, and in which cache blocks."""
