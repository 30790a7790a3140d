"""The number of drafts, on simulated machines."""

from dataclasses import replace
from statistics import mode

import pytest

from tests.scheduler.simulated import CPU, EIGHT_GPUS, Simulation


def drafting(machine, streams, acceptance, **options):
    simulation = Simulation(machine, draft_tokens=5, **options)
    simulation.acceptance = acceptance
    for _ in range(streams):
        simulation.submit(2048 if machine is EIGHT_GPUS else 8)
    return simulation


def usual_drafts(simulation, steps=64):
    return mode(step.proposed for step in simulation.run(steps)[steps // 2 :])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "streams", "acceptance"),
    [(EIGHT_GPUS, 1, 0.8), (EIGHT_GPUS, 8, 0.1), (EIGHT_GPUS, 16, 0.6), (CPU, 1, 0.5), (CPU, 16, 0.5)],
)
def test_the_chosen_number_is_nearly_as_fast_as_the_best_fixed_one(machine, streams, acceptance):
    def rate(fixed):
        steps = drafting(machine, streams, acceptance, drafts_per_batch_size=fixed).run(40 + 600 // streams)
        return sum(step.tokens for step in steps[40:]) / sum(step.seconds for step in steps[40:])

    assert rate([]) > 0.92 * max(rate([drafts]) for drafts in (0, 1, 3, 5))


def test_drafts_fall_as_the_load_rises_and_come_back_when_it_leaves():
    simulation = drafting(EIGHT_GPUS, 1, 0.6)
    assert usual_drafts(simulation) >= 2
    crowd = [simulation.submit(2048) for _ in range(400)]
    while not crowd[-1].generated:
        simulation.step()
    assert usual_drafts(simulation, 24) <= 1
    for sequence in crowd:
        simulation.scheduler.release(sequence.id)
    assert usual_drafts(simulation) >= 2


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("streams", [1, 4])
def test_drafts_stop_while_none_holds_and_resume_when_they_do(streams, seed):
    simulation = drafting(CPU, streams, 0, seed=seed)
    assert usual_drafts(simulation, 100) == 0
    simulation.acceptance = 1
    assert usual_drafts(simulation, 200) >= 3


@pytest.mark.parametrize("seed", range(5))
def test_a_lookup_that_seldom_finds_anything_stays_ready_for_a_passage_to_copy(seed):
    simulation = drafting(replace(CPU, draft_seconds=0, row_seconds=1e-3), 1, 0.6, seed=seed)
    simulation.found = 0.03
    simulation.run(200)
    simulation.found = simulation.acceptance = 1
    assert sum(step.tokens for step in simulation.run(20)) > 20 * 4


@pytest.mark.parametrize(("streams", "drafts"), [(1, 4), (2, 0), (3, 2), (9, 2)])
def test_a_stated_number_holds_whatever_is_accepted(streams, drafts):
    steps = drafting(CPU, streams, 0, drafts_per_batch_size=[4, 0, 2]).run(40)
    assert {step.proposed for step in steps[5:]} == {drafts}
