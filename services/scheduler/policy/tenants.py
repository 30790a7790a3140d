"""Who shares the model: each tenant's weight, what it has queued, and how far it is ahead of the others."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import inf
from typing import Literal

from fourstroke.scheduler.policy.sequence import Sequence

Measure = Literal["requests", "tokens", "size"]


class Leads:
    """How much more each tenant has had than the least served of those that want more.

    No lead is below 0, so a tenant that asks for nothing saves nothing up.
    """

    def __init__(self) -> None:
        self._of: dict[str, float] = {}

    def __getitem__(self, tenant: str) -> float:
        return self._of.get(tenant, 0.0)

    def add(self, served: Mapping[str, float], wanting: Collection[str], most: float = inf) -> None:
        leads = self._of | {tenant: self[tenant] + amount for tenant, amount in served.items()}
        least = min((leads.get(tenant, 0.0) for tenant in wanting), default=inf)
        self._of = {tenant: min(lead - least, most) for tenant, lead in leads.items() if lead > least}

    def clear(self) -> None:
        self._of.clear()


@dataclass(slots=True)
class Account:
    """Of the requests that are held, whether they wait, run or have finished."""

    weight: float = 1.0
    requests: int = 0
    tokens: int = 0  # of their prompts
    size: int = 0  # in bytes


class Tenants:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}  # of those that have requests
        self.total = Account()
        self.leads = Leads()  # in seconds of having the model alone, over the weight
        self.contested_seconds = 0.0

    @property
    def several(self) -> bool:
        return len(self.accounts) > 1

    def weight(self, tenant: str) -> float:
        return account.weight if (account := self.accounts.get(tenant)) else 1.0

    def add(self, sequence: Sequence) -> None:
        """A tenant has the weight of its latest request."""
        account, weight = self.accounts.setdefault(sequence.tenant, Account()), sequence.weight
        account.weight = weight if 0 < weight < inf else 1.0
        self._count(sequence, 1)

    def remove(self, sequence: Sequence) -> None:
        self._count(sequence, -1)
        if not self.accounts[sequence.tenant].requests:
            del self.accounts[sequence.tenant]

    def has_room(self, tenant: str, measure: Measure, more: int, limit: int) -> bool:
        """One tenant may fill the queue. The others then get parts of a reserve that is as large again.

        Each may hold an equal part of what is left of the reserve, so some is always left for the next.
        """
        total: int = getattr(self.total, measure) + more
        own: int = getattr(self.accounts.get(tenant, Account()), measure) + more
        return total <= limit or own * len(self.accounts.keys() | {tenant}) <= 2 * limit - total

    def _count(self, sequence: Sequence, sign: int) -> None:
        for account in (self.accounts[sequence.tenant], self.total):
            account.requests += sign
            account.tokens += sign * sequence.prompt_length
            account.size += sign * sequence.size
