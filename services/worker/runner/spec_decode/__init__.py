"""Drafts tokens cheaply, and has the model check several in one step."""
