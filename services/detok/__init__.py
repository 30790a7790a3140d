"""Turns token logs into text, reasoning and tool calls."""
