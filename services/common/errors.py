"""The error that ends a command with one message and no traceback."""


class StartupError(Exception):
    """Something that the operator can mend. The message names the cause and, if it can, the cure."""

    EXIT_STATUS = 2  # as for a bad flag; a crash exits with 1
