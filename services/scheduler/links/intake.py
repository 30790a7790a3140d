"""Gateways' requests: checks them, queues them, and releases them when their gateway is done or gone."""

import asyncio
import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fourstroke.common.logs import log_request
from fourstroke.common.rpc.link import Outbox
from fourstroke.scheduler.links.groups import Groups
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.scheduler.policy.sequence import Sequence
from fourstroke.scheduler.settings import SchedulerSettings
from fourstroke.scheduler.store.committer import Committer
from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.scheduler_pb2 import (
    REFUSAL_BUSY,
    REFUSAL_INVALID,
    Load,
    Submission,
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
    arriving: list[Sequence] = field(default_factory=list)  # of a submission that is to be continued
    grammars: set[str] = field(default_factory=set)  # of those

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
            self._scheduler.enqueue(self._adopt(claim.request), claim.output, claim.weights)
        for submission in message.submissions:
            self._consider(link, submission)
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

    def _adopt(self, request: Request, neighbour: Sequence | None = None) -> Sequence:
        if not self._settings.enable_prefix_caching:
            request.cache_salt += request.id
        return Sequence(request, neighbour)

    def _own(self, link: GatewayLink, request_id: str) -> None:
        if self.owners.get(request_id) is not link:
            self.owners[request_id] = link
            self._scheduler.resume(request_id)  # a pause ends with the link that asked for it

    def _release(self, link: GatewayLink, request_id: str) -> None:
        if self.owners.get(request_id) is link:
            del self.owners[request_id]
            self._scheduler.release(request_id)

    def _consider(self, link: GatewayLink, submission: Submission) -> None:
        for request in submission.requests:
            self._own(link, request.id)
            link.arriving.append(self._adopt(request, *link.arriving[-1:]))
            link.grammars.add(request.sampling.grammar)
        if submission.continued or not link.arriving:
            return
        sequences, grammars = link.arriving, link.grammars - {""}
        link.arriving, link.grammars = [], set()
        if grammars:
            task = asyncio.create_task(self._prepare(link, sequences, grammars))
            self._preparing.add(task)
            task.add_done_callback(self._preparing.discard)
        else:
            self._decide(link, sequences)

    async def _prepare(self, link: GatewayLink, sequences: list[Sequence], grammars: set[str]) -> None:
        errors = [error for grammar in grammars if (error := await self._groups.prepare(grammar))]
        if all(self.owners.get(sequence.id) is link for sequence in sequences):
            self._decide(link, sequences, *errors[:1])
            self._groups.pump()

    def _decide(self, link: GatewayLink, sequences: list[Sequence], fault: str = "") -> None:
        verdict = Verdict(id=sequences[0].id)
        repeated = verdict.id in self._scheduler.sequences  # its verdict was lost with a link
        if not repeated and (fault := fault or self._fault(sequences)):
            verdict.refusal, verdict.reason = REFUSAL_INVALID, fault
        elif not repeated and (shortage := self._shortage(sequences)):
            verdict.refusal, verdict.reason = REFUSAL_BUSY, shortage
        if verdict.refusal:
            for sequence in sequences:
                self._release(link, sequence.id)
            link.tell(verdict)
            return
        for sequence in sequences:
            self._scheduler.enqueue(sequence)
        log_request(sequences[0].trace_id, "Queued; %d requests are waiting", len(self._scheduler.waiting))
        self._committer.room -= self._record_bytes(sequences)
        self._committer.then(partial(link.tell, verdict), [sequence.id for sequence in sequences])

    def _fault(self, sequences: list[Sequence]) -> str:
        if (tokens := _prompt_tokens(sequences)) > (most := self._settings.max_queued_tokens):
            return f"All choices' prompts have {tokens} tokens; the limit is {most} (--max-queued-tokens)."
        if len(sequences) > (most := self._settings.max_queued_requests):
            return f"The request has {len(sequences)} choices; the limit is {most} (--max-queued-requests)."
        if (size := _size(sequences)) > (most := self._settings.max_queued_bytes):
            return f"All choices together take {size} bytes; the limit is {most} (--max-queued-bytes)."
        if (size := self._prompt_experts_bytes(sequences)) > MOST_PROMPT_EXPERTS_BYTES:
            return (
                f"The routed experts of all choices' prompts would take {size >> 20} MiB; the limit is "
                f"{MOST_PROMPT_EXPERTS_BYTES >> 20}. Leave some out with routed_experts_prompt_start."
            )
        if seconds := self._seconds_barred(sequences):
            return (
                "A worker crashed on this same request a short while ago, so it is refused for "
                f"{math.ceil(seconds)} more seconds."
            )
        if not self.max_model_len:
            return ""
        for sequence in sequences:
            if not sequence.tokens:
                return "The prompt must have at least one whole token."
            # The gateway may have reckoned max_tokens for a roomier worker, which has left since.
            if (length := sequence.prompt_length + min(sequence.max_tokens, 1)) > self.max_model_len:
                return f"The request needs {length} tokens of context; the limit is {self.max_model_len}."
            if (
                np.frombuffer(sequence.tokens, np.uint32).max() >= self.vocab_size
            ):  # so negative ids count too
                return f"The prompt has a token outside the model's vocabulary of {self.vocab_size}."
        return ""

    def _seconds_barred(self, sequences: list[Sequence]) -> float:
        culprits = self._scheduler.culprits
        unlike = [each for each in sequences if each.choice < 2 and culprits.until]  # the rest repeat these
        return max((culprits.seconds_left(each.request) for each in unlike), default=0)

    def _shortage(self, sequences: list[Sequence]) -> str:
        if not self.max_model_len:
            return "No worker has joined yet."
        total, settings = self._scheduler.tenants.total, self._settings
        has_room = partial(self._scheduler.tenants.has_room, sequences[0].tenant)
        if not has_room("requests", len(sequences), settings.max_queued_requests):
            return f"The queue is full: it holds {total.requests} requests (--max-queued-requests)."
        if not has_room("tokens", _prompt_tokens(sequences), settings.max_queued_tokens):
            return f"The queue is full: it holds {total.tokens} tokens (--max-queued-tokens)."
        if not has_room("size", _size(sequences), settings.max_queued_bytes):
            return f"The queue is full: it holds {total.size} bytes (--max-queued-bytes)."
        if self._record_bytes(sequences) > self._committer.room:
            return "Redis is near its maxmemory."
        return ""

    def _record_bytes(self, sequences: list[Sequence]) -> int:
        return (
            _size(sequences) + _RECORD_OVERHEAD_BYTES * len(sequences) + self._prompt_experts_bytes(sequences)
        )

    def _prompt_experts_bytes(self, sequences: list[Sequence]) -> int:
        asked = (
            each.prompt_length - each.routed_start for each in sequences if each.routed_start is not None
        )
        return self.routed_experts_bytes * sum(asked)


def _prompt_tokens(sequences: list[Sequence]) -> int:
    return sum(sequence.prompt_length for sequence in sequences)


def _size(sequences: list[Sequence]) -> int:
    return sum(sequence.size for sequence in sequences)
