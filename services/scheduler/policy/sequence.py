"""A request in the scheduler: its token log, and where the log's cache entries are."""

import time
from array import array
from bisect import bisect_left
from dataclasses import dataclass, field

from fourstroke.common.tokens import pack_ids, unpack_ids
from fourstroke.scheduler.policy.digests import BlockShape, extend_digests, first_digests
from fourstroke.scheduler.policy.packed_settings import PackedSettings, pack_settings
from fourstroke.v1.request_pb2 import (
    FINISH_END_TOKEN,
    FINISH_ERROR,
    FINISH_LENGTH,
    FINISH_UNSPECIFIED,
    Finish,
    Progress,
    Request,
    RoutedExperts,
    Score,
)

CRASHES_BEFORE_ISOLATION = 2
CRASHES_BEFORE_FAILURE = CRASHES_BEFORE_ISOLATION + 1
MOST_ROUTED_BYTES = 384 << 20  # a record must fit one Redis string, of 512 MiB


@dataclass(eq=False, slots=True)
class Allocation:
    """A running sequence's place in a lane."""

    lane: str
    slot: int
    blocks: list[int]
    computed: int  # positions that are in the cache once the steps in flight have run, if all drafts hold
    limit: int  # the log ends at this length, or outgrows the lane
    end: int  # positions that are ever computed
    indexed: int  # leading blocks that the prefix cache knows
    shape: BlockShape
    filled: int = 0  # positions that were in the cache after `step`
    step: int = 0  # the last one that came back
    rows_in_flight: int = 0
    drafts_in_flight: int = 0  # of those rows
    planned: int = 0  # when it last got rows, in the lane's steps
    announced: int = 0  # blocks that the worker has been told of; 0 until the first step
    leaving: bool = False  # it gives its place up when its last step comes back
    followers: dict["Sequence", int] = field(default_factory=dict)  # each waits for a position
    entries: list[int] = field(default_factory=list)  # of its leading blocks, in the host tier
    loading: bool = False  # blocks from `computed` on are coming back from the host tier
    outdated: bool = False  # it began before the cache was reset, so its blocks serve nobody else
    first_computed: int = 0  # what the caches gave it
    first_length: int = 0  # of its log, when it was admitted

    @property
    def takes_rows(self) -> bool:
        return not (self.leaving or self.loading)


class Sequence:
    def __init__(self, request: Request, neighbour: "Sequence | None" = None) -> None:
        prompt = request.prompt
        self._settings: PackedSettings = pack_settings(request, neighbour._settings if neighbour else None)
        self.id = request.id
        self.tenant = request.tenant
        self.weight = request.weight
        self.trace_id = request.trace_id
        self.cache_salt = request.cache_salt
        self.choice = request.sampling.choice
        self.max_tokens = request.max_tokens
        self.scores_output = request.HasField("logprobs")
        self.scores_prompt = request.HasField("prompt_logprobs")
        self.routed_start = request.routed_experts_start if request.HasField("routed_experts_start") else None
        self.size = len(prompt) + sum(map(len, self._settings))
        self.priority_key = (request.priority, 0)  # the scheduler puts in its place in order of arrival
        self.tokens = unpack_ids(b"" if len(prompt) % 4 else prompt)  # an empty one is refused
        self.prompt_length = len(self.tokens)
        self.max_length = self.prompt_length + request.max_tokens
        self.scores: list[Score] = []
        self.prompt_scores: list[Score] = []
        self.routed_experts: list[RoutedExperts] = []
        self.weights = ""  # the digest of those that wrote its output, or are about to
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.restored_tokens: int | None = None  # of those, from a host tier if its lane has one
        self.queued_seconds = 0.0
        self.finish: Finish.ValueType = FINISH_UNSPECIFIED
        self.error = ""
        self.allocation: Allocation | None = None
        self.leader: Allocation | None = None  # whose blocks it waits for
        self.preemptions = 0
        self.stood_aside = False  # it last left a lane for a pause or for another tenant
        self.overtaken = 0
        self.crashes = 0  # of workers, in a row, while they computed `crash_site`
        self.crash_site = range(0)
        self._queued_at = time.monotonic()
        self._end_tokens = array("I", sorted(request.end_tokens))  # a set takes twenty times the memory
        self._digests: dict[BlockShape, list[bytes]] = {}

    @property
    def request(self) -> Request:
        """Made anew each time."""
        request = self._settings.unpack()
        request.prompt = pack_ids(self.prompt)
        return request

    @property
    def prompt(self) -> "array[int]":
        return self.tokens[: self.prompt_length]

    @property
    def number(self) -> int:
        return self.priority_key[1]

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def reusable(self) -> int:
        """Leading positions that need not be computed again: the later ones' logits are still needed."""
        if self.scores_prompt and not self.generated:
            return len(self.prompt_scores)
        return len(self.tokens) - 1

    @property
    def routed_tokens(self) -> int:
        """The position up to which its routed experts are known."""
        return sum(last.first_position + last.positions for last in self.routed_experts[-1:])

    @property
    def hashed(self) -> bool:
        return bool(self._digests)

    @property
    def suspect(self) -> bool:
        return self.crashes >= CRASHES_BEFORE_ISOLATION

    def digests(self, shape: BlockShape) -> list[bytes]:
        """One for each full block of the log. Each covers the salt and all that the block depends on."""
        if (digests := self._digests.get(shape)) is None:
            digests = self._digests[shape] = first_digests(self.cache_salt, shape, self.prompt)
        if len(digests) < (len(self.tokens) - shape.overlap) // shape.size:
            extend_digests(digests, self.cache_salt, shape, self.tokens)
        return digests

    def count_hit(self, positions: int, restored: int | None) -> None:
        """Its lane has these leading positions, the last `restored` of them from a host tier."""
        if self.cached_tokens is None:
            self.cached_tokens = self.prompt_length
            self.queued_seconds = time.monotonic() - self._queued_at
        elif self.generated:
            return
        self.cached_tokens = min(positions, self.cached_tokens)  # a hit may have been lost with a worker
        self.restored_tokens = restored and max(self.cached_tokens - (positions - restored), 0)

    def adopt_weights(self, weights: str) -> None:
        """Only these weights serve now. One answer is never written by two models."""
        if self.finish or weights in ("", self.weights):
            return
        if self.generated and self.weights:
            self.fail("The model's weights were replaced during this answer; send the request again.")
            return
        if not self.generated:
            self.prompt_scores = []
        self.weights = weights

    def append(self, token: int) -> None:
        self.tokens.append(token)
        ends = self._end_tokens
        if ends and token <= ends[-1] and ends[bisect_left(ends, token)] == token:
            self.finish = FINISH_END_TOKEN
            del self.scores[self.generated :]  # of accepted drafts that went past the end
        elif len(self.tokens) >= self.max_length:
            self.finish = FINISH_LENGTH

    def add_routed_experts(self, stretch: RoutedExperts) -> None:
        positions = stretch.first_position + stretch.positions - (self.routed_start or 0)
        if positions * stretch.layers * stretch.chosen * stretch.id_bytes > MOST_ROUTED_BYTES:
            self.fail(f"The routed experts of this answer exceed {MOST_ROUTED_BYTES >> 20} MiB.")
        elif not self.finish:
            self.routed_experts.append(RoutedExperts())
            self.routed_experts[-1].CopyFrom(stretch)  # a part of a message keeps all of it in memory

    def catch_up(self, output: bytes, weights: str) -> None:
        """Take over tokens that were delivered, but are missing here. Nobody reads their scores again."""
        if output and weights:
            self.weights = weights
        for token in unpack_ids(output)[self.generated :]:
            self.append(token)
            if self.scores_output:
                self.scores.append(Score())

    def fail(self, error: str) -> None:
        if not self.finish:
            self.finish, self.error = FINISH_ERROR, error

    def run_out_of_context(self) -> None:
        """No lane can hold it. An answer that has begun ends as it would at any context's end."""
        if self.generated:
            self.finish = FINISH_LENGTH
        else:
            self.fail(f"No worker that is left can hold {len(self.tokens)} tokens of context.")

    def blame(self, site: range, alone: bool) -> bool:
        """A worker died with these positions in flight. Only deaths at one place add up. True if it fails."""
        same_place = max(site.start, self.crash_site.start) < min(site.stop, self.crash_site.stop)
        self.crashes = self.crashes + 1 if same_place else 1
        self.crash_site = site
        if guilty := alone and self.crashes >= CRASHES_BEFORE_FAILURE and not self.finish:
            self.fail(f"A worker crashed on this request {self.crashes} times in a row, the last time alone.")
        return guilty

    def write_log(self, progress: Progress, start: int, routed_start: int = 0) -> None:
        """Fill `progress` from token `start` on, and with the experts from stretch `routed_start` on."""
        progress.tokens.extend(self.tokens[self.prompt_length + start :])
        if self.scores:
            progress.scores.extend(self.scores[start:])
        if self.routed_experts:
            progress.routed_experts.extend(self.routed_experts[routed_start:])
        if start == 0:
            progress.prompt_scores.extend(self.prompt_scores)
            progress.cached_tokens, progress.queued_seconds = self.cached_tokens or 0, self.queued_seconds
            progress.weights = self.weights
            if self.restored_tokens is not None:
                progress.restored_tokens = self.restored_tokens
        if self.finish:
            progress.finish, progress.error = self.finish, self.error

    def read_log(self, progress: Progress) -> None:
        if progress.tokens or progress.finish:
            self.tokens.extend(progress.tokens)
            self.scores, self.prompt_scores = list(progress.scores), list(progress.prompt_scores)
            self.routed_experts = list(progress.routed_experts)
            self.cached_tokens, self.queued_seconds = progress.cached_tokens, progress.queued_seconds
            self.restored_tokens = progress.restored_tokens if progress.HasField("restored_tokens") else None
            self.finish, self.error, self.weights = progress.finish, progress.error, progress.weights
