"""This package holds what all routes share: reading bodies, guarding access and streaming replies."""
