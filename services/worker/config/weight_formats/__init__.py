"""The ways in which a checkpoint may store a quantised matrix, one to a file. Needs no torch."""
