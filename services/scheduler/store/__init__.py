"""The store keeps the scheduler's state and its lease in Redis."""
