"""Gateways' requests: checks them, queues them, and releases them when their gateway is done or gone."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fourstroke.common.logs import log_request
from fourstroke.common.rpc.link import Outbox
from fourstroke.scheduler.links.groups import Groups
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.scheduler.settings import SchedulerSettings
from fourstroke.scheduler.store.committer import Committer
from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.scheduler_pb2 import (
    REFUSAL_BUSY,
    REFUSAL_INVALID,
    Load,
    SubmitRequest,
    SubmitResponse,
    Verdict,
)

_RECORD_OVERHEAD_BYTES = 512
MOST_PROMPT_EXPERTS_BYTES = 256 << 20  # of one submission, whose choices may all reach Redis in one commit


@dataclass(eq=False)
class GatewayLink:
    outbox: Outbox[SubmitResponse] = field(default_factory=lambda: Outbox(SubmitResponse))
    load: Load | None = None  # as last reported

    def tell(self, verdict: Verdict) -> None:
        self.outbox.next.verdicts.append(verdict)


class Intake:
    def __init__(
        self, scheduler: Scheduler, committer: Committer, groups: Groups, settings: SchedulerSettings
    ) -> None:
        self.max_model_len = 0  # these three outlast the worker that they came from
        self.vocab_size = 0
        self.routed_experts_bytes = 0
        self._scheduler = scheduler
        self._committer = committer
        self._groups = groups
        self._settings = settings
        self.owners: dict[str, GatewayLink] = {}
        self._preparing: set[asyncio.Task[None]] = set()

    def handle(self, link: GatewayLink, message: SubmitRequest) -> None:
        for claim in message.claims:
            self._own(link, claim.request.id)
            self._scheduler.submit(self._adopt(claim.request), claim.output, claim.weights)
        for submission in message.submissions:
            self._consider(link, [self._adopt(request) for request in submission.requests])
        for request_id in message.released:
            self._release(link, request_id)
        for request_id, paused in message.paused.items():
            if self.owners.get(request_id) is link:
                (self._scheduler.pause if paused else self._scheduler.resume)(request_id)
        if message.cache_resets:
            self._scheduler.reset_cache()
        for reset_id in message.cache_resets:
            self._committer.then(partial(link.tell, Verdict(id=reset_id)))
        self._groups.pump()

    def drop(self, link: GatewayLink) -> None:
        """A gateway that comes back claims its requests again, and finds their blocks in the prefix cache."""
        for request_id in [name for name, owner in self.owners.items() if owner is link]:
            self._release(link, request_id)
        self._groups.pump()

    def _adopt(self, request: Request) -> Request:
        """A copy, because a part of a message keeps all of it in memory."""
        copy = Request.FromString(request.SerializeToString())
        if not self._settings.enable_prefix_caching:
            copy.cache_salt += copy.id
        return copy

    def _own(self, link: GatewayLink, request_id: str) -> None:
        if self.owners.get(request_id) is not link:
            self.owners[request_id] = link
            self._scheduler.resume(request_id)  # a pause ends with the link that asked for it

    def _release(self, link: GatewayLink, request_id: str) -> None:
        if self.owners.get(request_id) is link:
            del self.owners[request_id]
            self._scheduler.release(request_id)

    def _consider(self, link: GatewayLink, requests: list[Request]) -> None:
        if not requests:
            return
        for request in requests:
            self._own(link, request.id)
        if grammars := {request.sampling.grammar for request in requests} - {""}:
            task = asyncio.create_task(self._prepare(link, requests, grammars))
            self._preparing.add(task)
            task.add_done_callback(self._preparing.discard)
        else:
            self._decide(link, requests)

    async def _prepare(self, link: GatewayLink, requests: list[Request], grammars: set[str]) -> None:
        errors = [error for grammar in grammars if (error := await self._groups.prepare(grammar))]
        if all(self.owners.get(request.id) is link for request in requests):
            self._decide(link, requests, *errors[:1])
            self._groups.pump()

    def _decide(self, link: GatewayLink, requests: list[Request], fault: str = "") -> None:
        verdict = Verdict(id=requests[0].id)
        repeated = verdict.id in self._scheduler.sequences  # its verdict was lost with a link
        if not repeated and (fault := fault or self._fault(requests)):
            verdict.refusal, verdict.reason = REFUSAL_INVALID, fault
        elif not repeated and (shortage := self._shortage(requests)):
            verdict.refusal, verdict.reason = REFUSAL_BUSY, shortage
        if verdict.refusal:
            for request in requests:
                self._release(link, request.id)
            link.tell(verdict)
            return
        for request in requests:
            self._scheduler.submit(request)
        log_request(requests[0].trace_id, "Queued; %d requests are waiting", len(self._scheduler.waiting))
        self._committer.room -= self._record_bytes(requests)
        self._committer.then(partial(link.tell, verdict))

    def _fault(self, requests: Sequence[Request]) -> str:
        if (tokens := _prompt_tokens(requests)) > (most := self._settings.max_queued_tokens):
            return f"All choices' prompts have {tokens} tokens; the limit is {most} (--max-queued-tokens)."
        if len(requests) > (most := self._settings.max_queued_requests):
            return f"The request has {len(requests)} choices; the limit is {most} (--max-queued-requests)."
        if (size := self._prompt_experts_bytes(requests)) > MOST_PROMPT_EXPERTS_BYTES:
            return (
                f"The routed experts of all choices' prompts would take {size >> 20} MiB; the limit is "
                f"{MOST_PROMPT_EXPERTS_BYTES >> 20}. Leave some out with routed_experts_prompt_start."
            )
        if seconds := max(map(self._scheduler.culprits.seconds_left, requests)):
            return (
                "A worker crashed on this same request a short while ago, so it is refused for "
                f"{math.ceil(seconds)} more seconds."
            )
        if not self.max_model_len:
            return ""
        for prompt, max_tokens in {(request.prompt, request.max_tokens) for request in requests}:
            if not prompt or len(prompt) % 4:
                return "The prompt must have at least one whole token."
            # The gateway may have reckoned max_tokens for a roomier worker, which has left since.
            if (length := len(prompt) // 4 + min(max_tokens, 1)) > self.max_model_len:
                return f"The request needs {length} tokens of context; the limit is {self.max_model_len}."
            if np.frombuffer(prompt, "<u4").max() >= self.vocab_size:  # unsigned, so negative ids count too
                return f"The prompt has a token outside the model's vocabulary of {self.vocab_size}."
        return ""

    def _shortage(self, requests: Sequence[Request]) -> str:
        if not self.max_model_len:
            return "No worker has joined yet."
        total, settings = self._scheduler.tenants.total, self._settings
        has_room = partial(self._scheduler.tenants.has_room, requests[0].tenant)
        if not has_room("requests", len(requests), settings.max_queued_requests):
            return f"The queue is full: it holds {total.requests} requests (--max-queued-requests)."
        if not has_room("tokens", _prompt_tokens(requests), settings.max_queued_tokens):
            return f"The queue is full: it holds {total.tokens} tokens (--max-queued-tokens)."
        if self._record_bytes(requests) > self._committer.room:
            return "Redis is near its maxmemory."
        return ""

    def _record_bytes(self, requests: Sequence[Request]) -> int:
        settings = sum(request.ByteSize() + _RECORD_OVERHEAD_BYTES for request in requests)
        return settings + self._prompt_experts_bytes(requests)

    def _prompt_experts_bytes(self, requests: Sequence[Request]) -> int:
        if not self.routed_experts_bytes:
            return 0
        asking = [request for request in requests if request.HasField("routed_experts_start")]
        left_out = sum(request.routed_experts_start for request in asking)
        return self.routed_experts_bytes * (_prompt_tokens(asking) - left_out)


def _prompt_tokens(requests: Sequence[Request]) -> int:
    return sum(len(request.prompt) for request in requests) // 4
