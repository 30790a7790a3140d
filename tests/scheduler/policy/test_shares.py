"""Tenants share the model by weight."""

import random
from collections import Counter

import pytest

from fourstroke.scheduler.policy.shares import TURN_SECONDS
from tests.scheduler.paper import Rig, expected_output, limits, output_of
from tests.scheduler.policy.test_policy import prompt, rows
from tests.scheduler.policy.test_properties import seeds
from tests.scheduler.simulated import EIGHT_GPUS, Simulation

STEP_SECONDS = 0.25
TURN_STEPS = int(TURN_SECONDS / STEP_SECONDS)


class Team(Rig):
    def __init__(self, workers=1, **shape):
        super().__init__(limits(**shape), workers, pace="off", timer=lambda batch: STEP_SECONDS)
        self.asked = []

    def ask(self, tenant, count, length, max_tokens, kind=None, **fields):
        fields |= {"tenant": tenant, "cache_salt": tenant}
        for number in range(len(self.asked), len(self.asked) + count):
            tokens = prompt(length, number if kind is None else kind)
            self.asked.append(self.submit(f"r{number}", tokens, max_tokens, **fields))
        return self.asked[-count:]

    def advance(self, steps):
        """The tokens that each tenant got meanwhile."""
        before = {each: each.generated for each in self.asked}
        for _ in range(steps):
            self.step()
        return sum((Counter({each.tenant: each.generated - had}) for each, had in before.items()), Counter())

    def steps_until(self, condition, most=2000):
        return next(steps for steps in range(1, most) if self.step() and condition())

    @property
    def running(self):
        return Counter(each.tenant for lane in self.workers for each in lane.running)

    @property
    def preemptions(self):
        return sum(lane.events.preemptions for lane in self.workers)


@pytest.mark.parametrize("seed", seeds(quick=3, total=10))
def test_tenants_with_queues_get_tokens_by_weight_whatever_their_priorities_and_lengths(seed):
    rng = random.Random(seed)
    team = Team(rng.randint(1, 2), blocks=400, seqs=rng.choice([1, 3, 8]), budget=64)
    weights = {tenant: rng.choice([1, 2, 3]) for tenant in "abc"[: rng.randint(2, 3)]}
    for tenant, weight in weights.items():
        length = rng.choice([30, 80])
        team.ask(tenant, 9000 // length, 4, length, weight=weight, priority=rng.randint(-9, 9))
    tokens = team.advance(25 * TURN_STEPS)
    for tenant, weight in weights.items():  # a tenant is never more than about two turns off
        assert tokens[tenant] / tokens.total() == pytest.approx(weight / sum(weights.values()), abs=2 / 25)


def test_priority_orders_a_tenant_s_own_requests():
    team = Team(seqs=1)
    late, early = (team.ask("a", 1, 3, 2, priority=priority)[0] for priority in (-5, -9))
    [other] = team.ask("b", 1, 3, 2, priority=100)
    team.run()
    order = [arrival.request.id for batch in team.batches for arrival in batch.arrivals]
    assert order == [early.id, other.id, late.id]


@pytest.mark.parametrize("shape", [{"blocks": 900, "seqs": 8}, {"blocks": 100, "seqs": 32}])
def test_a_newcomer_starts_at_once_beside_a_tenant_that_holds_every_slot_or_block(shape):
    team = Team(budget=64, **shape)
    batch = team.ask("batch", 100, 40, 300, priority=-100)
    team.advance(12)
    before = team.preemptions
    [agent] = team.ask("agent", 1, 40, 3)
    assert team.steps_until(lambda: agent.generated) <= 4
    assert 1 <= team.preemptions - before <= 2
    for each in batch[10:]:
        team.scheduler.release(each.id)
    team.run()
    assert all(output_of(each) == expected_output(each.request) for each in (agent, *batch[:10]))


@pytest.mark.parametrize("trickle", [0, 1])
def test_a_tenant_saves_nothing_up_while_it_asks_for_little(trickle):
    team = Team(blocks=900, seqs=8, budget=64)
    team.ask("busy", 400, 4, 20)
    team.ask("idle", trickle, 4, 700)
    team.advance(15 * TURN_STEPS)
    team.ask("idle", 100, 4, 20)
    team.advance(10)
    tokens = team.advance(3 * TURN_STEPS)
    assert tokens["idle"] / tokens.total() == pytest.approx(0.5, abs=1 / 8)


def test_equal_tenants_settle_and_then_evict_nobody():
    team = Team(blocks=2000, seqs=8, budget=64)
    team.ask("a", 20, 8, 500)
    team.advance(5)
    team.ask("b", 20, 8, 500)
    team.advance(10 * TURN_STEPS)
    assert team.running == {"a": 4, "b": 4} and team.preemptions <= 6


def test_a_prompt_that_needs_most_of_the_cache_waits_only_a_few_turns():
    team = Team(blocks=100, seqs=16, budget=256)
    team.ask("batch", 500, 8, 100)
    team.advance(5)
    [long] = team.ask("agent", 1, 360, 2)
    assert team.steps_until(lambda: long.finish) <= 2 * TURN_STEPS


def test_a_request_that_holds_the_whole_cache_makes_way_and_loses_little():
    team = Team(blocks=400, budget=16)
    [long] = team.ask("batch", 1, 1590, 9)
    team.advance(20)
    [short] = team.ask("agent", 1, 20, 2)
    assert team.steps_until(lambda: short.finish) <= TURN_STEPS and not long.generated
    team.run()
    assert rows(team) < 1590 + 9 + 2 * 22


@pytest.mark.parametrize("budget", [16, 256])
def test_requests_that_cannot_run_together_take_turns_without_thrashing(budget):
    team = Team(blocks=200, budget=budget)
    pair = [team.ask(tenant, 1, 500, 290)[0] for tenant in "ab"]
    team.run()
    assert all(output_of(each) == expected_output(each.request) for each in pair)
    assert rows(team) < 2 * 2 * 790


@pytest.mark.parametrize("budget", [2, 64])
@pytest.mark.parametrize("weight", [1, 3])
def test_prompts_are_read_by_weight_however_many_a_tenant_has(weight, budget):
    team = Team(blocks=3000, seqs=16, budget=budget)
    [one] = team.ask("one", 1, 60 * budget, 1, weight=weight)
    team.ask("many", 4, 30 * budget, 1, priority=-1)
    team.advance(40)
    read = one.allocation.filled / (40 * budget)
    assert read == pytest.approx(weight / (weight + 1), abs=2 / 40)


def test_a_short_prompt_is_read_in_the_next_paced_step_beside_another_tenant_s_many():
    simulation = Simulation(EIGHT_GPUS)
    simulation.submit(10)
    for _ in range(200):
        simulation.submit(2000, 1)
    simulation.run(5)
    agent = simulation.submit(2500, 1, tenant="agent")
    simulation.run(3)
    assert agent.finish


def test_blocks_that_choices_share_count_once():
    team = Team(blocks=200, seqs=8, budget=256)
    team.ask("choices", 20, 200, 100, kind=0)
    team.ask("plain", 20, 4, 100)
    tokens = team.advance(4 * TURN_STEPS)
    assert tokens["choices"] / tokens.total() == pytest.approx(0.5, abs=1 / 8)


def test_when_blocks_run_out_the_tenant_that_holds_most_is_preempted():
    team = Team(blocks=60, budget=64)
    batch = team.ask("batch", 4, 20, 100, priority=-1)
    [agent] = team.ask("agent", 1, 4, 60)
    team.run()
    assert not agent.preemptions and any(each.preemptions for each in batch)


def test_a_request_goes_to_its_cache_although_another_tenant_has_a_backlog_there():
    team = Team(2, blocks=3000, budget=64)
    [first] = team.ask("agent", 1, 800, 1, kind=0)
    team.send()
    lane = first.allocation.lane
    team.run()
    [backlog] = team.ask("batch", 1, 5000, 1)
    team.send()
    [second] = team.ask("agent", 1, 810, 1, kind=0)
    team.step()
    team.send()
    assert backlog.allocation.lane == lane == second.allocation.lane


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf")])
def test_a_weight_that_is_no_positive_number_counts_as_1(weight):
    team = Team(blocks=200)
    team.ask("odd", 9, 4, 9, weight=weight)
    team.ask("plain", 9, 4, 9)
    team.step()
    assert team.running == {"odd": 4, "plain": 4}
