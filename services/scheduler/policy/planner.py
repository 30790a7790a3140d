"""Shares out one step's rows among the sequences of a lane."""

from fourstroke.scheduler.policy.lane import Lane
from fourstroke.scheduler.policy.sequence import Seat, Sequence

Seated = tuple[Sequence, Seat]


def plan_step(lane: Lane) -> None:
    decodes: list[Seated] = []
    prefills: list[Seated] = []
    for sequence, seat in lane.seats():
        if not seat.leaving and not (sequence.crashes and _on_trial(sequence, seat)):
            (prefills if len(sequence.tokens) - seat.computed > 1 else decodes).append((sequence, seat))
    if lane.stages > 1:
        decodes = _microbatch(lane, decodes)

    rows = lane.budget
    spare = (rows - len(decodes)) // (2 if prefills else 1)  # drafts must not starve prefills
    drafts = min(lane.drafts, spare // max(len(decodes), 1))
    for sequence, seat in decodes:
        if not seat.leaving:  # it may have been preempted for an earlier one
            rows -= _plan_decode(lane, sequence, seat, drafts)
    _plan_prefills(lane, rows, [(sequence, seat) for sequence, seat in prefills if not seat.leaving])


def find_suspect(lane: Lane) -> Seated | None:
    """A sequence that has come to the place where workers crashed."""
    return next((each for each in lane.seats() if each[0].crashes and _on_trial(*each)), None)


def plan_trial(lane: Lane, suspect: Sequence, seat: Seat) -> None:
    """A step for a suspect alone, so that a crash is its doing and nobody else's."""
    if (known := len(suspect.tokens) - seat.computed) > 1:
        lane.add_rows(suspect, seat, min(known, lane.budget))
    elif not _plan_decode(lane, suspect, seat, min(lane.drafts, lane.budget - 1)):
        return
    lane.next_flight.trial = True


def _on_trial(sequence: Sequence, seat: Seat) -> bool:
    return sequence.suspect and not seat.leaving and seat.computed >= sequence.crash_site.start


def _microbatch(lane: Lane, decodes: list[Seated]) -> list[Seated]:
    """A token must leave a pipeline before its successor enters, so sequences take turns in equal groups."""
    inside = {slot for flight in list(lane.flights)[1 - lane.stages :] for slot in flight.spans}
    ready = sorted((each for each in decodes if each[1].slot not in inside), key=lambda each: each[1].planned)
    return sorted(ready[: -(-len(decodes) // lane.stages)], key=lambda each: each[0].rank)


def _plan_decode(lane: Lane, sequence: Sequence, seat: Seat, drafts: int) -> int:
    """Returns the rows given: none if the steps in flight may be enough, or if blocks are short."""
    rows = min(1 + drafts, seat.end - (seat.computed - seat.drafts_in_flight))
    if rows <= 0 or not lane.grow(seat, seat.computed + rows):
        return 0
    lane.add_rows(sequence, seat, rows, drafts=rows - 1)
    return rows


def _plan_prefills(lane: Lane, rows: int, prefills: list[Seated]) -> None:
    """The first in rank is sure of half the rows; the rest go to whichever finish soonest."""
    wanted = {sequence: _prefill_end(sequence) - seat.computed for sequence, seat in prefills}
    granted = {sequence: min(wanted[sequence], (rows + 1) // 2) for sequence, _ in prefills[:1]}
    rows -= sum(granted.values())
    for sequence in sorted(wanted, key=lambda each: (each.rank[0], wanted[each])):
        if not rows:
            break
        more = min(wanted[sequence] - granted.get(sequence, 0), rows)
        granted[sequence] = granted.get(sequence, 0) + more
        rows -= more
    for sequence, seat in prefills:
        if granted.get(sequence):
            lane.add_rows(sequence, seat, granted[sequence])


def _prefill_end(sequence: Sequence) -> int:
    length = len(sequence.tokens)
    return min(length, sequence.crash_site.start) if sequence.suspect else length
