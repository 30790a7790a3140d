"""Reads and checks a rank's weights, or makes random ones."""
