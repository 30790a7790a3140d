"""A worker on paper. Its cache holds a hash of each prefix, so any wrong or overwritten entry shows."""

from collections import Counter, deque
from dataclasses import dataclass, field

from fourstroke.common.tokens import pack_ids, unpack_ids
from fourstroke.scheduler.policy.host_tier import HostTier
from fourstroke.scheduler.policy.scheduler import Scheduler
from fourstroke.v1.request_pb2 import Request, Score
from fourstroke.v1.worker_pb2 import BatchResult, DescribeResponse, RunResponse, TransferResult

VOCABULARY = 50


def extend(state, token):
    return (state * 1_000_003 + token + 1) % (2**61 - 1)


def next_token(state, request):
    return extend(state, request.sampling.seed) ** 2 % 1_000_000_007 % VOCABULARY


def request(name, prompt, max_tokens, **fields):
    return Request(id=name, prompt=pack_ids(prompt), max_tokens=max_tokens, **fields)


def states(tokens):
    found = [0]
    for token in tokens:
        found.append(extend(found[-1], token))
    return found[1:]


def expected_output(request):
    state, output = states(unpack_ids(request.prompt))[-1], []
    while len(output) < request.max_tokens and not (output and output[-1] in request.end_tokens):
        output.append(next_token(state, request))
        state = extend(state, output[-1])
    return output


def limits(blocks=64, block_size=4, seqs=8, budget=16, **fields):
    return DescribeResponse(
        pools=1,
        num_blocks=blocks,
        block_size=block_size,
        max_num_seqs=seqs,
        max_num_batched_tokens=budget,
        max_model_len=blocks * block_size,
        vocab_size=VOCABULARY,
        **fields,
    )


class Crash(Exception):
    pass


@dataclass
class Resident:
    request: Request
    tokens: list
    computed: int
    scored: int
    blocks: list
    states: list = field(default_factory=list)


class PaperWorker:
    def __init__(self, limits, memory=None):
        self.limits = limits
        self.memory = {} if memory is None else memory  # of the host tier: a digest and contents, by entry
        self.transfers = deque()  # each with what its blocks held as it began
        self.cache = [[None] * limits.block_size for _ in range(limits.num_blocks)]
        self.draft_cache = [block[:] for block in self.cache]
        self.residents = {}
        self.rows = 0
        self.fatal = {}  # request id: the position that crashes this worker

    def execute(self, batch):
        assert not (batch.await_transfers and self.transfers)
        for transfer in batch.transfers:
            self._begin(transfer)
        self._update(batch)
        assert sum(batch.counts) <= self.limits.max_num_batched_tokens
        assert len(set(batch.slots)) == len(batch.slots)
        result = BatchResult()
        for slot, count in zip(batch.slots, batch.counts, strict=True):
            self._compute(slot, count, result)
        return result

    def end_transfer(self):
        transfer, before = self.transfers.popleft()
        assert self._contents(transfer) == before, "A block was written to during its transfer."
        digests = [transfer.digests[at : at + 16] for at in range(0, len(transfer.digests), 16)]
        for done, (block, entry, digest) in enumerate(
            zip(transfer.blocks, transfer.entries, digests, strict=True)
        ):
            if not transfer.is_load:
                self.memory[entry] = digest, *before[done]
            elif self.memory.get(entry, [None])[0] == digest:
                self.cache[block], self.draft_cache[block] = map(list, self.memory[entry][1:])
            else:
                return TransferResult(whole=done)
        return TransferResult(whole=len(digests))

    def _begin(self, transfer):
        """Whatever a transfer writes to is junk until it has ended."""
        for block, entry in zip(transfer.blocks, transfer.entries, strict=True):
            if transfer.is_load:
                self.cache[block], self.draft_cache[block] = (
                    [object()] * self.limits.block_size for _ in "ab"
                )
            else:
                self.memory.pop(entry, None)
        self.transfers.append((transfer, self._contents(transfer)))

    def _contents(self, transfer):
        return [(self.cache[block][:], self.draft_cache[block][:]) for block in transfer.blocks]

    def _update(self, batch):
        for slot in batch.vacated_slots:
            del self.residents[slot]
        for arrival in batch.arrivals:
            assert arrival.slot not in self.residents and arrival.slot < self.limits.max_num_seqs
            tokens = [*unpack_ids(arrival.request.prompt), *unpack_ids(arrival.output)]
            self.residents[arrival.slot] = Resident(
                arrival.request,
                tokens,
                arrival.computed_tokens,
                arrival.scored_tokens,
                [*arrival.blocks],
                states(tokens),
            )
        for slot, block in zip(batch.growing_slots, batch.new_blocks, strict=True):
            self.residents[slot].blocks.append(block)
        assert len({*batch.copy_targets}) == len(batch.copy_targets)
        assert not {*batch.copy_sources} & {*batch.copy_targets}
        for source, target in zip(batch.copy_sources, batch.copy_targets, strict=True):
            self.cache[target], self.draft_cache[target] = self.cache[source][:], self.draft_cache[source][:]

    def _compute(self, slot, count, result):
        resident = self.residents[slot]
        request, first = resident.request, resident.computed
        prompt_length = len(request.prompt) // 4
        limit = min(prompt_length + request.max_tokens, self.limits.max_model_len)
        drafts = count - 1 if len(resident.tokens) - first == 1 else 0
        assert count and drafts <= self.limits.draft_tokens and first + count - drafts <= len(resident.tokens)
        if self.fatal.get(request.id, -1) in range(first, first + count):
            raise Crash
        if request.max_tokens and len(resident.tokens) >= limit:
            assert self.limits.draft_tokens, "Without drafts the scheduler knows when to stop."
            return
        drafts = min(drafts, max(limit - len(resident.tokens) - 1, 0))
        accepted = resident.states[-1] % (drafts + 1)
        self._run_rows(slot, count if len(resident.tokens) - first > 1 else 1, result)
        for _ in range(accepted):
            self._run_rows(slot, 1, result)
        for position in range(resident.computed, resident.computed + drafts - accepted):
            self._write(resident, position, "rejected", self.cache)
        if self.limits.identity.block_overlap:
            self._draft(resident, first, limit)

    def _draft(self, resident, first, limit):
        """A draft layer's entry at a position depends on the token after it."""
        known = min(resident.computed, len(resident.tokens) - 1)
        for position in range(first, known):
            self._write(resident, position, resident.states[position + 1], self.draft_cache)
        history = [entry for block in resident.blocks for entry in self.draft_cache[block]]
        assert history[:known] == resident.states[1 : known + 1]
        if resident.computed == len(resident.tokens) - 1:
            for position in range(known, min(known + self.limits.lookahead, limit)):
                self._write(resident, position, "guessed", self.draft_cache)

    def _run_rows(self, slot, count, result):
        resident = self.residents[slot]
        request, span = resident.request, range(resident.computed, resident.computed + count)
        for position in span:
            self._write(resident, position, resident.states[position], self.cache)
        history = [entry for block in resident.blocks for entry in self.cache[block]][: span.stop]
        assert history == resident.states[: span.stop], "The cache holds another request's entries."
        resident.computed, self.rows = span.stop, self.rows + count
        if request.HasField("prompt_logprobs"):
            scored = range(max(span.start, resident.scored), min(span.stop, len(request.prompt) // 4 - 1))
            result.scores.add(slot=slot, prompt=[Score(rank=position + 1) for position in scored])
        if span.stop == len(resident.tokens) and request.max_tokens:
            token = next_token(resident.states[-1], request)
            resident.tokens.append(token)
            resident.states.append(extend(resident.states[-1], token))
            result.slots.append(slot)
            result.tokens.append(token)
            if request.HasField("logprobs"):
                result.scores.add(slot=slot, output=[Score(rank=span.stop)])

    def _write(self, resident, position, entry, cache):
        block, place = divmod(position, self.limits.block_size)
        cache[resident.blocks[block]][place] = entry


class Rig:
    """A scheduler and paper workers, with as many steps in flight as in a server."""

    def __init__(self, limits, workers=1, pace="auto", timer=lambda batch: 0):
        self.limits = limits
        self.scheduler = Scheduler(pace)
        self.timer = timer
        self.workers = {}  # by lane
        self.queues = {}
        self.fatal = {}
        self.steps = self.crashes = self._joined = 0
        self.batches = []
        for _ in range(workers):
            self.join()

    def join(self, memory=None, record=b""):
        self._joined += 1
        name, entries = f"worker{self._joined}/0", self.limits.tier_entries
        tier = HostTier(name, entries, record, self.scheduler.journal) if entries else None
        lane = self.scheduler.add_lane(name, self.limits, 0, [], tier)
        self.workers[lane], self.queues[lane] = PaperWorker(self.limits, memory), deque()
        self.workers[lane].fatal = self.fatal

    def crash(self, lane):
        self.crashes += 1
        tier = (self.workers[lane].memory, bytes(lane.tier.record)) if lane.tier else ()
        del self.workers[lane], self.queues[lane]
        self.scheduler.lose_lane(lane)
        self.join(*tier)

    def send(self):
        for lane, queue in self.queues.items():
            while len(queue) <= lane.stages and (batches := self.scheduler.plan([lane])):
                queue += batches

    def finish_step(self, lane):
        self.batches.append(batch := self.queues[lane].popleft())
        try:
            result = self.workers[lane].execute(batch)
        except Crash:
            self.crash(lane)
        else:
            self.steps += 1
            response = RunResponse(step=self.steps, results=[result], seconds=self.timer(batch))
            self.scheduler.absorb([lane], response)

    def end_transfer(self, lane):
        self.scheduler.absorb([lane], RunResponse(transfer=self.workers[lane].end_transfer()))

    def step(self):
        """False if there was nothing to do."""
        self.send()
        busy = [lane for lane, queue in self.queues.items() if queue]
        for lane in busy:
            self.finish_step(lane)
        copying = [lane for lane, worker in self.workers.items() if lane.tier and worker.transfers]
        for lane in copying:
            self.end_transfer(lane)
        self.audit()
        return bool(busy or copying)

    def run(self, most_steps=100_000):
        for _ in range(most_steps):
            if not self.step():
                assert all(sequence.finish for sequence in self.scheduler.sequences.values()), "Stuck."
                return
        raise AssertionError("It never ends.")

    def submit(self, *arguments, **fields):
        self.scheduler.submit(made := request(*arguments, **fields))
        return self.scheduler.sequences[made.id]

    def audit(self):
        for lane in self.scheduler.lanes.values():
            pool, holders = lane.pool, [0] * lane.pool.size
            pinned = [block for step in (*lane.in_flight, lane.next_step) for block in step.copied]
            if tier := lane.tier:
                pinned += [block for each in tier.transfers() if not each.is_load for block in each.blocks]
                tables = [each.entries for each in (*tier.transfers(), *dict(lane.allocations()).values())]
                entries = Counter(entry for table in (*tables, *tier.leaving) for entry in table)
                assert tier.pool.holders == [entries[entry] for entry in range(tier.pool.size)]
                assert sorted([*tier.pool.free, *tier.pool.idle, *entries]) == list(range(tier.pool.size))
            for block in [
                *pinned,
                *(block for _, allocation in lane.allocations() for block in allocation.blocks),
            ]:
                holders[block] += 1
            assert holders == pool.holders
            held = [block for block, count in enumerate(holders) if count]
            assert sorted([*pool.free, *pool.idle, *held]) == list(range(pool.size))
            for step in lane.in_flight:  # blocks are not handed on while a step in flight uses them
                assert all(span.sequence.allocation is span.allocation for span in step.spans.values())


def output_of(sequence):
    return list(sequence.tokens[sequence.prompt_length :])
