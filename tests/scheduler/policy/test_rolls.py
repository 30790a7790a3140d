"""Worker groups of different kinds replace each other, and serve side by side."""

import random

import pytest

from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import FINISH_ERROR, FINISH_LENGTH, Sampling
from tests.scheduler.paper import Rig, expected_output, limits, output_of, request
from tests.scheduler.policy.test_properties import check_result, submit_random

MTP = {"draft_tokens": 3, "lookahead": 2, "identity": {"block_overlap": 1}}


def join(rig, description):
    usual, rig.limits = rig.limits, description
    rig.join()
    rig.limits = usual
    return list(rig.workers)[-1]


def stop(rig, lane):
    del rig.workers[lane], rig.queues[lane]
    rig.scheduler.lose_lane(lane)


def weighing(weights):
    return limits(seqs=2, identity={"weights": weights})


@pytest.mark.parametrize("seed", range(20))
def test_groups_of_any_block_size_and_context_give_the_same_logs(seed):
    """The paper worker checks every cache entry that it reads."""
    rng, rig = random.Random(seed), Rig(limits(seqs=1))
    [roomiest] = rig.workers
    for event in range(200):
        if (chance := rng.random()) < 0.15:
            submit_random(rig, rng, f"r{event}")
        elif chance < 0.22:
            if len(rig.workers) == 3:
                stop(rig, rng.choice([lane for lane in rig.workers if lane is not roomiest]))
            join(rig, limits(rng.randint(4, 12), rng.choice([2, 4, 5]), **rng.choice([{}, MTP])))
        rig.step()
    rig.run()
    for sequence in rig.scheduler.sequences.values():
        assert sequence.finish != FINISH_ERROR
        check_result(sequence)


@pytest.mark.parametrize("kind", [{}, MTP], ids=["plain", "mtp"])
def test_an_answer_that_outgrows_a_shorter_context_moves_to_a_longer_one(kind):
    rig = Rig(limits(blocks=5, **kind))
    sequence = rig.submit("a", range(10), 40)
    rig.step()
    longer = join(rig, limits(block_size=8))
    rig.run()
    assert output_of(sequence) == expected_output(sequence.request)
    assert all(worker.rows for worker in rig.workers.values()) and not longer.running


@pytest.mark.parametrize("generated", [3, 20])
def test_an_answer_ends_by_length_if_only_a_shorter_context_is_left(generated):
    rig = Rig(limits())
    sequence = rig.submit("a", range(10), 40)
    while sequence.generated < generated:
        rig.step()
    stop(rig, *rig.workers)
    join(rig, limits(blocks=5))
    rig.run()
    assert sequence.finish == FINISH_LENGTH
    assert output_of(sequence) == expected_output(sequence.request)[: max(generated, 10)]


def test_new_weights_fail_only_answers_that_have_begun_and_at_once():
    rig = Rig(weighing("old"))
    begun = rig.submit("begun", range(5), 40, priority=9)
    rig.step()
    scored = rig.submit("scored", range(45), 2, prompt_logprobs=0)
    while not scored.prompt_scores:
        rig.step()
    waiting = [rig.submit(f"r{n}", [n], 5, sampling=Sampling(seed=n)) for n in range(30)]
    assert begun.generated and not scored.generated
    stop(rig, *rig.workers)
    join(rig, weighing("new"))
    assert begun.finish == FINISH_ERROR and "weights were replaced" in begun.error
    assert not scored.prompt_scores, "The old weights made them."
    rig.run()
    for sequence in (scored, *waiting):
        check_result(sequence)


@pytest.mark.parametrize("joined", [False, True], ids=["before the worker", "after it"])
def test_a_gateway_says_which_weights_began_an_answer(joined):
    rig, made = Rig(weighing("new"), workers=int(joined)), request("", range(5), 9)
    for weights in ("old", "new"):
        rig.scheduler.submit(request(weights, range(5), 9), pack_ids(expected_output(made)[:3]), weights)
    if not joined:
        rig.join()
    rig.run()
    old, new = rig.scheduler.sequences.values()
    assert (old.finish, old.generated) == (FINISH_ERROR, 3)
    assert output_of(new) == expected_output(made)
