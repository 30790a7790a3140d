"""The one event stream that every wire format is written from, and the message that it adds up to."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from fourstroke.common.failures import NO_TOKEN_LEFT
from fourstroke.gateway.engine.jobs import Job
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.v1.detok_pb2 import Delta
from fourstroke.v1.request_pb2 import (
    FINISH_ABORTED,
    FINISH_END_TOKEN,
    FINISH_ERROR,
    FINISH_LENGTH,
    FINISH_REPETITION,
    Progress,
    RoutedExperts,
    Score,
)

Kind = Literal["reasoning", "content", "call"]
FinishReason = Literal["stop", "length", "tool_calls", "repetition"]
_CUT_SHORT: dict[int, FinishReason] = {FINISH_LENGTH: "length", FINISH_REPETITION: "repetition"}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(16)


@dataclass(eq=False)
class ReplyPart:
    """A run of reasoning or of content, or one tool call, whose text is its arguments."""

    kind: Kind
    fragments: list[str] = field(default_factory=list)
    name: str = ""
    call_id: str = ""
    call_index: int = 0
    cut: bool = False  # a call that has not reached its end

    @property
    def text(self) -> str:
        return "".join(self.fragments)


class ReplyEvent(NamedTuple):
    """A part opens, grows by `text`, and closes before the next one opens."""

    action: Literal["open", "grow", "close"]
    part: ReplyPart
    text: str = ""


@dataclass(eq=False)
class Choice:
    index: int
    prompt: Sequence[int]
    parts: list[ReplyPart] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    # These three copy what they are given. A part of a delta would keep its whole step's message in memory.
    scores: RepeatedCompositeFieldContainer[Score] = field(default_factory=lambda: Progress().scores)
    prompt_scores: RepeatedCompositeFieldContainer[Score] = field(default_factory=lambda: Progress().scores)
    routed_experts: RepeatedCompositeFieldContainer[RoutedExperts] = field(
        default_factory=lambda: Progress().routed_experts
    )
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    deltas: int = 0
    finish_reason: FinishReason | None = None
    stop_string: str | None = None
    end_token: int | None = None
    _open: ReplyPart | None = None
    _calls: int = 0

    @property
    def calls(self) -> list[ReplyPart]:
        return [part for part in self.parts if part.kind == "call" and not part.cut]

    @property
    def is_past_reasoning(self) -> bool:
        """Until then, a token that has spelled nothing yet may still turn out to be reasoning."""
        if self.parts:
            return self.parts[-1].kind != "reasoning"
        return bool(self.finish_reason) and not self.reasoning_tokens

    def text(self, kind: Kind) -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)

    def absorb(self, delta: Delta) -> list[ReplyEvent]:
        progress = delta.progress
        finish = progress.finish
        if finish in (FINISH_ERROR, FINISH_ABORTED):
            status = 400 if progress.error.startswith(NO_TOKEN_LEFT) else 500  # SDKs would retry a 500
            raise ApiError(progress.error or "The server aborted this request.", status=status)
        if not self.deltas:
            self.cached_tokens = progress.cached_tokens
            self.prompt_scores.extend(progress.prompt_scores)
        self.deltas += 1
        self.tokens += progress.tokens[:]  # a slice is quicker than iterating over a repeated field
        if scores := progress.scores:
            self.scores.extend(scores)
        if routed_experts := progress.routed_experts:
            self.routed_experts.extend(routed_experts)
        self.reasoning_tokens += delta.reasoning_tokens

        events: list[ReplyEvent] = []
        for piece in delta.pieces:
            match piece.WhichOneof("kind"):
                case "content":
                    self._write("content", piece.content, events)
                case "reasoning":
                    self._write("reasoning", piece.reasoning, events)
                case "call_name":
                    call = ReplyPart("call", [], piece.call_name, new_id("call_"), self._calls, cut=True)
                    self._calls += 1
                    self._switch_to(call, events)
                case "call_arguments":
                    self._write("call", piece.call_arguments, events)
                case "call_end":
                    self.parts[-1].cut = False
                    self._switch_to(None, events)
        if finish:
            self._switch_to(None, events)
            self.stop_string = delta.stop_string or None
            self.end_token = self.tokens[-1] if finish == FINISH_END_TOKEN and self.tokens else None
            called = finish == FINISH_END_TOKEN and self.calls
            self.finish_reason = _CUT_SHORT.get(finish, "tool_calls" if called else "stop")
        return events

    def _write(self, kind: Kind, text: str, events: list[ReplyEvent]) -> None:
        if text:
            if self._open is None or self._open.kind != kind:
                self._switch_to(ReplyPart(kind), events)
            self.parts[-1].fragments.append(text)
            events.append(ReplyEvent("grow", self.parts[-1], text))

    def _switch_to(self, part: ReplyPart | None, events: list[ReplyEvent]) -> None:
        if self._open:
            events.append(ReplyEvent("close", self._open))
        if part:
            self.parts.append(part)
            events.append(ReplyEvent("open", part))
        self._open = part


class Usage(NamedTuple):
    prompt: int
    cached: int  # of the prompt
    output: int
    reasoning: int  # of the output

    @classmethod
    def of(cls, choices: Sequence[Choice], n: int = 1) -> "Usage":
        """A prompt counts once, however many choices continue it."""
        groups = [choices[start : start + n] for start in range(0, len(choices), n)]
        return cls(
            prompt=sum(len(group[0].prompt) for group in groups),
            cached=sum(min(choice.cached_tokens for choice in group) for group in groups),
            output=sum(len(choice.tokens) for choice in choices),
            reasoning=sum(choice.reasoning_tokens for choice in choices),
        )


@dataclass(frozen=True)
class Reply:
    id: str
    model: str
    jobs: Sequence[Job] = ()
    choices: Sequence[Choice] = ()  # one for each job
    n: int = 1  # choices per prompt
    created: int = field(default_factory=lambda: int(time.time()))

    @property
    def usage(self) -> Usage:
        return Usage.of(self.choices, self.n)
