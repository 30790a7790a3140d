"""A request is charged for its memory until its reply has been sent."""

from starlette.types import ASGIApp, Receive, Scope, Send

from fourstroke.gateway.memory import MemoryBudget
from fourstroke.gateway.owners import current_tenant


class ChargeMemory:
    def __init__(self, app: ASGIApp, budget: MemoryBudget) -> None:
        self._app = app
        self._budget = budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._budget.charging(current_tenant.get().owner):
            await self._app(scope, receive, send)
