"""Shares out one step's rows among the sequences of a lane."""

from fourstroke.scheduler.policy.lane import Lane
from fourstroke.scheduler.policy.sequence import Allocation, Sequence

Allocated = tuple[Sequence, Allocation]


def plan_step(lane: Lane) -> None:
    decodes: list[Allocated] = []
    prefills: list[Allocated] = []
    for sequence, allocation in lane.allocations():
        if not allocation.leaving and not (sequence.crashes and _on_trial(sequence, allocation)):
            (prefills if len(sequence.tokens) - allocation.computed > 1 else decodes).append(
                (sequence, allocation)
            )
    if lane.stages > 1:
        decodes = _microbatch(lane, decodes)

    rows = lane.budget
    spare = (rows - len(decodes)) // (2 if prefills else 1)  # drafts must not starve prefills
    drafts = min(lane.drafts, spare // max(len(decodes), 1))
    if drafts < lane.drafts:  # the next step will hardly have room for more
        lane.limit_drafts(drafts)
    for sequence, allocation in decodes:
        if not allocation.leaving:  # it may have been preempted for an earlier one
            rows -= _plan_decode(lane, sequence, allocation, drafts)
    _plan_prefills(
        lane, rows, [(sequence, allocation) for sequence, allocation in prefills if not allocation.leaving]
    )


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
    return sequence.suspect and not allocation.leaving and allocation.computed >= sequence.crash_site.start


def _microbatch(lane: Lane, decodes: list[Allocated]) -> list[Allocated]:
    """A token must leave a pipeline before its successor enters, so sequences take turns in equal groups."""
    inside = {slot for step in list(lane.in_flight)[1 - lane.stages :] for slot in step.spans}
    ready = sorted((each for each in decodes if each[1].slot not in inside), key=lambda each: each[1].planned)
    return sorted(ready[: -(-len(decodes) // lane.stages)], key=lambda each: each[0].priority_key)


def _plan_decode(lane: Lane, sequence: Sequence, allocation: Allocation, drafts: int) -> int:
    """Returns the rows given: none if the steps in flight may be enough, or if blocks are short."""
    rows = min(1 + drafts, allocation.end - (allocation.computed - allocation.drafts_in_flight))
    if rows <= 0 or not lane.grow(allocation, allocation.computed + rows):
        return 0
    lane.add_rows(sequence, allocation, rows, drafts=rows - 1)
    return rows


def _plan_prefills(lane: Lane, rows: int, prefills: list[Allocated]) -> None:
    """The first in priority is sure of half the rows; the rest go to whichever finish soonest."""
    wanted = {sequence: _prefill_end(sequence) - allocation.computed for sequence, allocation in prefills}
    granted = {sequence: min(wanted[sequence], (rows + 1) // 2) for sequence, _ in prefills[:1]}
    rows -= sum(granted.values())
    for sequence in sorted(wanted, key=lambda each: (each.priority_key[0], wanted[each])):
        if not rows:
            break
        more = min(wanted[sequence] - granted.get(sequence, 0), rows)
        granted[sequence] = granted.get(sequence, 0) + more
        rows -= more
    for sequence, allocation in prefills:
        if granted.get(sequence):
            lane.add_rows(sequence, allocation, granted[sequence])


def _prefill_end(sequence: Sequence) -> int:
    length = len(sequence.tokens)
    return min(length, sequence.crash_site.start) if sequence.suspect else length
