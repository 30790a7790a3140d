"""The parsers find reasoning and tool calls in text that is still arriving."""
