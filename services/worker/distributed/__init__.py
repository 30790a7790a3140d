"""Process groups, and the launching and linking of ranks. `launch` loads without torch."""
