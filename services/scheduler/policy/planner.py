"""Shares out one step's rows and time among the sequences of a worker group."""

from dataclasses import replace

from fourstroke.scheduler.policy.draft_count import DraftCount
from fourstroke.scheduler.policy.lane import Lane
from fourstroke.scheduler.policy.pace import LEAST_PREFILL_ROWS, Pace, PrefillBudget, paced_budget
from fourstroke.scheduler.policy.sequence import Allocation, Sequence
from fourstroke.scheduler.policy.step_cost import StepCost, StepWork
from fourstroke.scheduler.policy.tenants import Leads, Tenants
from fourstroke.v1.worker_pb2 import RunResponse

Allocated = tuple[Sequence, Allocation]


class StepPlanner:
    """The lanes of a group step together, so a prefill in one holds up the streams of all."""

    def __init__(self, lanes: list[Lane], pace: Pace, tenants: Tenants) -> None:
        self._tenants = tenants
        self._prefill_leads = {lane: Leads() for lane in lanes}  # in steps, over the weight
        self._lanes = lanes
        self._pace = pace
        self._cost = StepCost()
        self._draft_count = DraftCount(lanes[0].limits)

    def plan(self) -> None:
        lanes = self._lanes
        decodes, prefills = zip(*map(_decodes_and_prefills, lanes), strict=True)
        turns = [_microbatch(lane, own) for lane, own in zip(lanes, decodes, strict=True)]
        drafts = self._choose_drafts(max(turns, key=len))
        spare_rows = [
            _plan_decodes(lane, turn, drafts, beside_prefills=bool(waiting))
            for lane, turn, waiting in zip(lanes, turns, prefills, strict=True)
        ]
        if not any(prefills):
            return
        streaming = any(_positions_left(allocation) > 0 for own in decodes for _, allocation in own)
        pace = self._pace if streaming else "off"
        work = StepWork.slowest(lane.next_step.work() for lane in lanes)
        for lane, rows, waiting in zip(lanes, spare_rows, prefills, strict=True):
            if staying := [each for each in waiting if not each[1].leaving]:
                if pace != "off" and any(sequence.scores_prompt for sequence, _ in staying):
                    # Each scored row also runs the output head, which the estimates of cost leave out.
                    rows = min(rows, max(lane.budget // 4, LEAST_PREFILL_ROWS))
                self._share_prefills(lane, paced_budget(pace, self._cost, work, rows, lane.stages), staying)

    def learn(self, response: RunResponse) -> None:
        """From the oldest step in flight, before the lanes absorb it."""
        steps = [lane.in_flight[0] for lane in self._lanes]
        if not response.seconds or not any(step.spans for step in steps):
            return
        counts = [result.speculation for result in response.results]
        works = (step.work(own.draft_tokens) for step, own in zip(steps, counts, strict=True))
        work = StepWork.slowest(works)
        if not self._lanes[0].shape.overlap:  # with no draft layer, a draft costs only its row
            work = work._replace(draft_passes=0)
        self._cost.learn(work, response.seconds)
        if self._lanes[0].drafts and any(step.decodes for step in steps):
            self._draft_count.learn((span.drafts for step in steps for span in step.spans.values()), counts)

    def _share_prefills(self, lane: Lane, budget: PrefillBudget, prefills: list[Allocated]) -> None:
        """The tenant that has had least takes what it needs. Only rows count, so cached tokens are free."""
        leads, by_tenant = self._prefill_leads[lane], dict[str, list[Allocated]]()
        for each in prefills:
            by_tenant.setdefault(each[0].tenant, []).append(each)
        if len(by_tenant) == 1:
            leads.clear()
            _plan_prefills(lane, budget, prefills, LEAST_PREFILL_ROWS)
            return
        whole, served = replace(budget), dict[str, float]()
        for tenant in sorted(by_tenant, key=lambda name: (leads[name], _rows_wanted(by_tenant[name]))):
            before = budget.part_spent(whole)
            _plan_prefills(lane, budget, by_tenant[tenant], 0 if served else LEAST_PREFILL_ROWS)
            served[tenant] = (budget.part_spent(whole) - before) / self._tenants.weight(tenant)
        leads.add(served, [tenant for tenant, own in by_tenant.items() if _rows_wanted(own)] or by_tenant)

    def _choose_drafts(self, decodes: list[Allocated]) -> int:
        if not self._lanes[0].drafts:
            return 0
        history = sum(allocation.computed for _, allocation in decodes) / max(len(decodes), 1)
        return self._draft_count.choose(self._cost, len(decodes), history)


def find_suspect(lane: Lane) -> Allocated | None:
    """A sequence that has come to the place where workers crashed."""
    return next((each for each in lane.allocations() if each[0].crashes and _on_trial(*each)), None)


def plan_trial(lane: Lane, suspect: Sequence, allocation: Allocation) -> None:
    """A step for a suspect alone, so that a crash is its doing and nobody else's."""
    if (known := len(suspect.tokens) - allocation.computed) > 1:
        lane.add_rows(suspect, allocation, min(known, lane.budget))
    elif not _plan_decode(lane, suspect, allocation, min(lane.drafts, lane.budget - 1)):
        return
    lane.next_step.trial = True


def _on_trial(sequence: Sequence, allocation: Allocation) -> bool:
    return sequence.suspect and allocation.takes_rows and allocation.computed >= sequence.crash_site.start


def _decodes_and_prefills(lane: Lane) -> tuple[list[Allocated], list[Allocated]]:
    decodes: list[Allocated] = []
    prefills: list[Allocated] = []
    for sequence, allocation in lane.allocations():
        if allocation.takes_rows and not (sequence.crashes and _on_trial(sequence, allocation)):
            (prefills if len(sequence.tokens) - allocation.computed > 1 else decodes).append(
                (sequence, allocation)
            )
    return decodes, prefills


def _microbatch(lane: Lane, decodes: list[Allocated]) -> list[Allocated]:
    """A token must leave a pipeline before its successor enters, so sequences take turns in equal groups."""
    if lane.stages == 1:
        return decodes
    inside = {slot for step in list(lane.in_flight)[1 - lane.stages :] for slot in step.spans}
    ready = sorted((each for each in decodes if each[1].slot not in inside), key=lambda each: each[1].planned)
    return sorted(ready[: -(-len(decodes) // lane.stages)], key=lambda each: each[0].priority_key)


def _plan_decodes(lane: Lane, decodes: list[Allocated], drafts: int, beside_prefills: bool) -> int:
    """Verifies the drafts that were proposed, and has `drafts` new ones proposed. Returns the rows left."""
    rows = lane.budget
    spare = (rows - len(decodes)) // (2 if beside_prefills else 1)  # drafts must not starve prefills
    room = spare // max(len(decodes), 1)
    lane.limit_drafts(min(drafts, room))  # the next step will hardly have more room than this one
    for sequence, allocation in decodes:
        if not allocation.leaving:  # it may have been preempted for an earlier one
            rows -= _plan_decode(lane, sequence, allocation, min(lane.proposed[allocation.slot], room))
    return rows


def _plan_decode(lane: Lane, sequence: Sequence, allocation: Allocation, drafts: int) -> int:
    """Returns the rows given: none if the steps in flight may be enough, or if blocks are short."""
    rows = min(1 + drafts, _positions_left(allocation))
    if rows <= 0 or not lane.grow(allocation, allocation.computed + rows):
        return 0
    lane.add_rows(sequence, allocation, rows, drafts=rows - 1)
    return rows


def _plan_prefills(lane: Lane, budget: PrefillBudget, prefills: list[Allocated], least_rows: int) -> None:
    """The first in priority is sure of half the budget; the rest goes to whichever finish soonest."""
    starts = {sequence: allocation.computed for sequence, allocation in prefills}
    wanted = {sequence: _prefill_end(sequence) - start for sequence, start in starts.items()}
    first, half = prefills[0][0], budget.half()
    least = min(least_rows, wanted[first], half.rows)
    granted = {first: max(half.affords(starts[first], wanted[first]), least)}
    budget.spend(starts[first], granted[first])
    for sequence in sorted(wanted, key=lambda each: (each.priority_key[0], wanted[each])):
        had = granted.get(sequence, 0)
        more = budget.affords(starts[sequence] + had, wanted[sequence] - had)
        budget.spend(starts[sequence] + had, more)
        granted[sequence] = had + more
        if granted[sequence] < wanted[sequence]:
            break
    for sequence, allocation in prefills:
        if granted.get(sequence):
            lane.add_rows(sequence, allocation, granted[sequence])


def _rows_wanted(prefills: list[Allocated]) -> int:
    return sum(_prefill_end(sequence) - allocation.computed for sequence, allocation in prefills)


def _positions_left(allocation: Allocation) -> int:
    """After the steps in flight, if none of their drafts holds."""
    return allocation.end - (allocation.computed - allocation.drafts_in_flight)


def _prefill_end(sequence: Sequence) -> int:
    length = len(sequence.tokens)
    return min(length, sequence.crash_site.start) if sequence.suspect else length
