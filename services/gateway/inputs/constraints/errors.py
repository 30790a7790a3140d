"""The errors for a constraint that cannot be met or is not well formed."""

import contextlib
from collections.abc import Iterator

from fourstroke.gateway.inputs.constraints.budget import OverBudget


class ConstraintError(Exception):
    """A client's mistake. `param` names the request field that holds it."""

    def __init__(self, message: str, param: str) -> None:
        super().__init__(message)
        self.message = message
        self.param = param


class Unenforceable(Exception):
    """The same, from code that does not know which field it works on."""


@contextlib.contextmanager
def blame(param: str, subject: str = "") -> Iterator[None]:
    try:
        yield
    except (Unenforceable, OverBudget, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise ConstraintError(f"{subject or param} cannot be enforced: {cause}.", param) from None
