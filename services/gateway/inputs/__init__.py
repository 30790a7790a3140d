"""This package turns a request into jobs: prompt tokens, sampling rules and a grammar."""
