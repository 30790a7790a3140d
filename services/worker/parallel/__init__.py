"""Several ranks as one worker group. `share` and `launch` load without torch."""
