"""This package holds both ends of the gRPC links between services."""
