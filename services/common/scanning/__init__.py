"""The parts from which parsers of text that is still arriving are made."""
