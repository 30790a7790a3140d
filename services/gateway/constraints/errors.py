"""The error for a constraint that cannot be met or is not well formed."""


class ConstraintError(Exception):
    """A client's mistake. `param` names the request field that holds it."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
