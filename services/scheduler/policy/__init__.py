"""The policy decides what runs next. It works on plain data and does no I/O."""
