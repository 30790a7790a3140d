"""A request whose client does not read stands aside."""

import pytest

from tests.scheduler.paper import Rig, expected_output, limits, output_of
from tests.scheduler.policy.test_policy import prompt, rows


def settle(rig):
    while rig.step():
        pass


def test_a_paused_request_holds_nothing_and_goes_on_from_its_cached_blocks():
    rig = Rig(limits(seqs=1))
    paused, other = rig.submit("paused", prompt(40), 60), rig.submit("other", prompt(5, 1), 5)
    for _ in range(10):
        rig.step()
    rig.scheduler.pause("paused")
    generated, [lane] = paused.generated, rig.workers
    settle(rig)
    assert other.finish and paused.generated <= generated + 1  # one step was in flight
    assert lane.pool.available == lane.pool.size and not rig.workers[lane].residents

    rig.scheduler.resume("paused")
    rig.run()
    assert output_of(paused) == expected_output(paused.request)
    assert rows(rig) < 99 + 9 + lane.block_size
    assert (paused.preemptions, lane.events.preemptions, paused.cached_tokens) == (0, 0, 0)


@pytest.mark.parametrize("name", ["leader", "follower", "waiting"])
def test_a_request_may_be_paused_and_resumed_any_number_of_times_wherever_it_is(name):
    rig = Rig(limits(seqs=2))
    kinds = {"leader": 0, "follower": 0, "second": 1, "waiting": 2}
    sequences = {each: rig.submit(each, prompt(80, kind), 3) for each, kind in kinds.items()}
    rig.step()
    assert sequences["follower"].leader
    for act in [rig.scheduler.pause, rig.scheduler.resume] * 2 + [rig.scheduler.pause]:
        act(name)
        act(name)
    settle(rig)
    assert [each.id for each in sequences.values() if not each.finish] == [name]
    rig.scheduler.resume(name)
    rig.run()
    assert all(output_of(each) == expected_output(each.request) for each in sequences.values())


def test_a_long_answer_needs_no_more_room_to_resume_than_a_new_request():
    rig = Rig(limits(blocks=80))
    paused = rig.submit("paused", prompt(4), 300)
    for _ in range(100):
        rig.step()
    rig.scheduler.pause("paused")
    rig.submit("other", prompt(4, 1), 300)
    for _ in range(5):
        rig.step()
    rig.scheduler.resume("paused")
    rig.step()
    assert paused.allocation
