"""What a reply takes in a gateway's memory, estimated from its tokens and their scores."""

from collections.abc import Sequence

from fourstroke.gateway.engine.jobs import Job
from fourstroke.gateway.memory import hold
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.v1.request_pb2 import Progress, Request

_TOKEN_BYTES = 128  # its id and its text
_SCORE_BYTES, _ALTERNATIVE_BYTES = 256, 32  # as they are kept
_WRITTEN_BYTES = 512  # a logprob as objects and as JSON, which only one choice is at a time
_CHARGED_TOGETHER = 64 << 10


class ReplySize:
    """Its length is known only as it is written, so a reply that outgrows the limit fails then."""

    def __init__(self, jobs: Sequence[Job], limit: int, is_written_whole: bool) -> None:
        self._limit = limit
        self._is_written_whole = is_written_whole
        self._alternatives = _alternatives(jobs[0].request)
        scored = [
            (len(job.request.prompt) // 4, job.request.prompt_logprobs)
            for job in jobs
            if job.request.HasField("prompt_logprobs")
        ]
        self._kept = sum(tokens * (_SCORE_BYTES + count * _ALTERNATIVE_BYTES) for tokens, count in scored)
        self._prompt_entries = max((tokens * (count + 1) for tokens, count in scored), default=0)
        self._output_entries = 0  # of the longest choice
        self._charged = 0
        self._check(may_refuse=True)

    def add(self, progress: Progress) -> None:
        tokens = len(progress.tokens)
        self._kept += tokens * _TOKEN_BYTES
        if (count := self._alternatives) is not None:
            self._kept += tokens * (_SCORE_BYTES + count * _ALTERNATIVE_BYTES)
            if self._is_written_whole:
                self._output_entries = max(self._output_entries, (progress.offset + tokens) * (count + 1))
        for stretch in progress.routed_experts:
            self._kept += len(stretch.ids)
        self._check(may_refuse=False)

    def _check(self, may_refuse: bool) -> None:
        size = self._kept + (self._prompt_entries + self._output_entries) * _WRITTEN_BYTES
        if size > self._limit:
            problem = f"The reply takes over {self._limit} bytes of memory (--max-reply-bytes)"
            raise ApiError(f"{problem}; ask for fewer choices, tokens or logprobs.")
        if size - self._charged > _CHARGED_TOGETHER:
            hold(size - self._charged, may_refuse=may_refuse)
            self._charged = size


def _alternatives(request: Request) -> int | None:
    return max(request.logprobs, len(request.logprob_token_ids)) if request.HasField("logprobs") else None
