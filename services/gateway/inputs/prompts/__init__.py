"""From a conversation or a raw prompt to token ids."""
