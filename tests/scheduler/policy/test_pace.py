"""Prefills beside streams, on simulated machines whose steps vary by a tenth."""

import random
import statistics

import pytest

from fourstroke.scheduler.policy.least_squares import fit_non_negative
from fourstroke.scheduler.policy.pace import LEAST_PREFILL_ROWS, PrefillBudget
from fourstroke.scheduler.policy.step_cost import StepCost, StepWork, count_pairs
from fourstroke.v1.request_pb2 import Request
from tests.scheduler.simulated import CPU, EIGHT_GPUS, Simulation

LONG_PROMPTS = [(CPU, 8192), (EIGHT_GPUS, 131072)]


def streaming(machine, streams=4, **options):
    simulation = Simulation(machine, **options)
    for _ in range(streams):
        simulation.submit(128)
    simulation.run(30)
    return simulation


def seconds(steps):
    return [step.seconds for step in steps]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("machine", "length"), LONG_PROMPTS)
def test_the_default_cuts_the_longest_gap_to_a_quarter_and_delays_the_prompt_little(machine, length, seed):
    off, auto = (
        seconds(streaming(machine, 1 + seed, seed=seed, pace=pace).read(length)) for pace in ("off", "auto")
    )
    assert max(auto) <= max(off) / 4
    assert sum(auto) <= 1.3 * sum(off)


@pytest.mark.parametrize("seed", range(6))
def test_a_stated_pace_is_kept_and_used_by_any_mix_of_prompts(seed):
    rng = random.Random(seed)
    pace = rng.uniform(0.1, 0.5)
    simulation = streaming(EIGHT_GPUS, rng.randint(1, 8), seed=seed, pace=pace, lanes=rng.randint(1, 2))
    for _ in range(3):
        simulation.submit(rng.randint(100, 30_000), 1)
    steps = seconds(simulation.read(100_000))
    assert statistics.median(steps) == pytest.approx(pace, rel=0.15)
    assert max(steps) < 1.4 * pace


def test_a_prefill_keeps_the_pace_of_a_stream_in_another_lane():
    simulation = streaming(EIGHT_GPUS, 1, pace=0.2, lanes=2)
    simulation.submit(131072)
    steps = simulation.run(60)
    assert [len(lane.running) for lane in simulation.lanes] == [1, 1]
    assert 0.15 < max(seconds(steps)) < 0.3


def test_a_pipeline_shares_the_pace_among_its_stages():
    steps = streaming(EIGHT_GPUS, pace=0.4, pipeline_stages=2).read(65536)
    assert statistics.median(seconds(steps)) == pytest.approx(0.2, rel=0.15)


def test_a_long_history_is_not_forgotten_among_short_prompts():
    simulation = Simulation(EIGHT_GPUS, pace=0.2)
    long = simulation.submit(120_000, 1)
    while not long.finish:
        simulation.step()
    simulation.submit(128)
    for _ in range(100):
        simulation.read(100)
    simulation.scheduler.submit(Request(id="turn", prompt=long.request.prompt + bytes(4 * 8192)))
    steps = simulation.run(10)
    assert simulation.scheduler.sequences["turn"].cached_tokens > 119_000
    assert 0.15 < max(seconds(steps)) < 0.3


@pytest.mark.parametrize(("machine", "length"), LONG_PROMPTS)
def test_with_no_stream_chunks_stay_full(machine, length):
    steps = Simulation(machine, pace=0.01).read(length)
    assert [step.prefill_rows for step in steps] == [machine.budget] * (length // machine.budget)


def test_requests_for_one_token_are_not_streams():
    simulation = Simulation(CPU, pace=0.01)
    for _ in range(16):
        simulation.submit(256, 1)
    assert [step.prefill_rows for step in simulation.run(8)] == [CPU.budget] * 8


@pytest.mark.parametrize("machine", [CPU, EIGHT_GPUS])
def test_a_pace_that_cannot_be_kept_starves_no_prefill(machine):
    simulation = streaming(machine, pace=1e-6)
    steps = simulation.read(2 * machine.budget)[2:-1]  # two were planned before it came
    assert min(step.prefill_rows for step in steps) >= LEAST_PREFILL_ROWS
    assert statistics.mean(seconds(steps)) > 1.25 * statistics.mean(seconds(simulation.run(10)))


@pytest.mark.parametrize("seed", range(20))
def test_a_budget_affords_the_most_rows_that_fit(seed):
    rng = random.Random(seed)
    budget = PrefillBudget(rng.randrange(200), rng.random(), rng.uniform(0, 1e6), rng.uniform(0, 0.01), 1e-6)
    start, wanted = rng.randrange(10_000), rng.randrange(300)
    rows = budget.affords(start, wanted)
    budget.spend(start, rows)
    assert rows <= wanted and min(budget.rows, budget.seconds, budget.pairs) >= 0
    budget.spend(start + rows, 1)
    assert rows == wanted or min(budget.rows, budget.seconds, budget.pairs) < 0


@pytest.mark.parametrize("seed", range(5))
def test_a_linear_cost_is_learnt_despite_a_stall(seed):
    rng, cost = random.Random(seed), StepCost()

    def draw():
        streams, rows = rng.randint(1, 64), rng.choice([0, 2 ** rng.randint(4, 13)])
        pairs = count_pairs(rng.randrange(100_000), rows)
        work = StepWork(streams, streams * rng.randrange(100_000), 0, bool(rows), rows, pairs)
        return work, 0.01 + 2e-4 * streams + 1e-9 * (work.decode_pairs + pairs) + 1e-4 * rows

    for step in range(150):
        work, taken = draw()
        cost.learn(work, 30 if step == 100 else taken)
    for work, taken in (draw() for _ in range(20)):
        assert cost.estimate(work) == pytest.approx(taken, rel=0.2)


def test_a_fit_gives_no_term_a_negative_weight():
    assert fit_non_negative([[1, 1, 0], [1, 2, 0]], [3, 5]) == pytest.approx([1, 2, 0], rel=0.01)
    assert fit_non_negative([[1, 1, 0], [1, 2, 0]], [5, 3]) == pytest.approx([4, 0, 0], rel=0.01)


@pytest.mark.parametrize(("streams", "most"), [(0, 1), (1, 1 / 4)])
def test_a_prompt_that_is_scored_beside_a_stream_takes_a_quarter_of_a_step(streams, most):
    simulation = streaming(CPU, streams, pace=1000) if streams else Simulation(CPU, pace=1000)
    [lane] = simulation.scheduler.lanes.values()
    sequence = simulation.submit(4 * lane.budget, 1, prompt_logprobs=0)
    simulation.scheduler.plan([lane])
    assert sequence.allocation.computed == most * lane.budget
