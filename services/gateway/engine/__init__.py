"""This package runs jobs on the other services, and adds their deltas up to a reply."""
