"""What is done beside serving: planning, profiling, compiling ahead of time, and building the demo."""
