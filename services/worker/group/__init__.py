"""The leader and the followers of a worker group that has several ranks."""
