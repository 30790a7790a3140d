"""Follows each request's progress into the metrics, its tenant's quota, its trace and the log."""

import time

from fourstroke.common.failures import LOGITS_NOT_FINITE
from fourstroke.common.logs import log_request
from fourstroke.gateway.metrics import FINISH_REASONS, Metrics
from fourstroke.gateway.tenants.quotas import Lease
from fourstroke.gateway.tracing import Trace
from fourstroke.v1.request_pb2 import FINISH_LENGTH, Finish, Progress, Request


class CallStats:
    """The requests of one API call, one for each prompt and choice."""

    def __init__(self, metrics: Metrics, trace: Trace, reply_id: str, requests: int, lease: Lease) -> None:
        self.metrics = metrics
        self.trace = trace
        self.reply_id = reply_id
        self.lease = lease
        self.submitted = time.monotonic()
        self._requests = self._unfinished = requests
        self._longest = self._prompt_tokens = self._generated = 0

    def conclude(self, prompt_tokens: int, generated: int) -> None:
        self._unfinished -= 1
        self._longest = max(self._longest, generated)
        self._prompt_tokens += prompt_tokens
        self._generated += generated
        if not self._unfinished:
            self.metrics.longest_choice.observe(self._longest)
            self.trace.attributes |= {
                "gen_ai.response.model": self.metrics.model_name,
                "gen_ai.usage.prompt_tokens": self._prompt_tokens,
                "gen_ai.usage.completion_tokens": self._generated,
                "gen_ai.usage.num_sequences": self._requests,
            }


class RequestStats:
    """One request, from its acceptance to its end."""

    def __init__(self, call: CallStats, index: int, request: Request) -> None:
        self._call = call
        self._index = index
        self._request = request
        self._prompt_tokens = len(request.prompt) // 4
        self._pays_for_prompt = not request.sampling.choice  # as in `usage`, a prompt counts once
        self._cached = self._generated = 0
        self._first = self._last = self._started = 0.0
        self._lost = ""  # the kind of process whose recovery it waits for
        self._lost_at, self._generated_by_then = 0.0, 0

    def interrupt(self, lost: str, generated: int) -> None:
        """The recovery lasts until a token comes that is past those `generated` already."""
        if not self._lost:
            self._lost_at = time.monotonic()
        # A detok that loses the scheduler ends its links, and that news may come first.
        if self._lost in ("", "detok"):
            self._lost, self._generated_by_then = lost, generated

    def advance(self, progress: Progress) -> None:
        metrics, now, tokens = self._call.metrics, time.monotonic(), len(progress.tokens)
        if self._first:
            if tokens:
                metrics.between_tokens.observe(now - self._last)
        elif tokens or progress.finish == FINISH_LENGTH:
            self._begin(progress, now)
        if progress.error == LOGITS_NOT_FINITE:
            metrics.corrupted.inc()
        if self._lost and self._generated + tokens > self._generated_by_then:
            self._note_recovery(now)
        self._last = now
        self._generated += tokens
        metrics.generation_tokens.inc(tokens)
        self._call.lease.count_output(tokens)

    def finish(self, finish: Finish.ValueType) -> None:
        call, metrics, reason = self._call, self._call.metrics, FINISH_REASONS[finish]
        now = time.monotonic()
        seconds = now - call.trace.arrived
        metrics.finished[reason].inc()
        metrics.latency.observe(seconds)
        metrics.prompt_size.observe(self._prompt_tokens)
        metrics.output_size.observe(self._generated)
        if self._first:
            metrics.decode_time.observe(self._last - self._first)
        if self._generated > 1:
            metrics.per_token.observe((self._last - self._first) / (self._generated - 1))
        self._note_recovery(now)
        self._note_phases(now, reason)
        call.conclude(self._prompt_tokens * self._pays_for_prompt, self._generated)
        counts = (self._prompt_tokens, self._cached, self._generated)
        log_request(
            call.trace.id,
            "Ended by %s after %.2f s: %d prompt tokens, %d cached, %d generated, in %s for %s",
            reason,
            seconds,
            *counts,
            call.reply_id,
            call.trace.tenant,
        )

    def _begin(self, progress: Progress, now: float) -> None:
        call, metrics = self._call, self._call.metrics
        self._first, self._cached = now, progress.cached_tokens
        self._started = min(call.submitted + progress.queued_seconds, now)
        metrics.prompt_tokens.inc(self._prompt_tokens)
        metrics.cache_queries.inc(self._prompt_tokens)
        metrics.cache_hits.inc(on_device := progress.cached_tokens - progress.restored_tokens)
        if progress.HasField("restored_tokens"):
            metrics.tier_queries.inc(self._prompt_tokens - on_device)
            metrics.tier_hits.inc(progress.restored_tokens)
        metrics.first_token.observe(now - call.trace.arrived)
        metrics.queue_time.observe(progress.queued_seconds)
        metrics.prefill_time.observe(now - self._started)
        if self._pays_for_prompt:
            call.lease.count_prompt(self._prompt_tokens, self._cached)

    def _note_recovery(self, now: float) -> None:
        if self._lost:
            self._note("recovery", self._lost_at, now, lost=self._lost)
            self._lost = ""

    def _note_phases(self, now: float, reason: str) -> None:
        trace, submitted = self._call.trace, self._call.submitted
        self._note("queue", submitted, self._started or now)
        if not self._first:
            return
        self._note("prefill", self._started, self._first, tokens=self._prompt_tokens, cached=self._cached)
        self._note("decode", self._first, self._last, tokens=self._generated, finish_reason=reason)
        if not self._index:
            trace.attributes |= {
                "gen_ai.request.max_tokens": self._request.max_tokens,
                "gen_ai.request.temperature": self._request.sampling.temperature,
                "gen_ai.request.top_p": self._request.sampling.top_p or 1.0,
                "gen_ai.latency.time_in_queue": self._started - submitted,
                "gen_ai.latency.time_to_first_token": self._first - trace.arrived,
                "gen_ai.latency.time_in_model_prefill": self._first - self._started,
                "gen_ai.latency.time_in_model_decode": self._last - self._first,
            }

    def _note(self, phase: str, start: float, end: float, **facts: str | int) -> None:
        named = {f"fourstroke.{name}": value for name, value in (facts | {"choice": self._index}).items()}
        self._call.trace.note(phase, start, end, named)
