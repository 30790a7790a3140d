"""The host tier's bookkeeping, against a paper worker whose transfers end as late as a test likes."""

import random

import pytest

from fourstroke.common.failures import LOGITS_NOT_FINITE
from fourstroke.scheduler.policy import lane as lane_module
from fourstroke.scheduler.policy.host_tier import ENTRY_NOTE, HostTier
from fourstroke.scheduler.policy.journal import Journal
from tests.scheduler.paper import Rig, expected_output, limits, output_of
from tests.scheduler.policy.test_properties import play_any_mix, random_rig


def prompt(seed, length=41):
    return random.Random(seed).choices(range(50), k=length)


def answer(rig, tokens, max_tokens=2, **fields):
    sequence = rig.submit(f"r{len(rig.scheduler.sequences)}", tokens, max_tokens, **fields)
    rig.run()
    assert output_of(sequence) == expected_output(sequence.request)
    return sequence


def steps_without_transfers(rig, count):
    [lane] = rig.workers
    for _ in range(count):
        rig.send()
        rig.finish_step(lane)


def lost_blocks(rig):
    return sum(each.lost_blocks for lane in rig.workers for each in lane.events.transfers)


@pytest.mark.parametrize("seed", range(80))
def test_any_mix_gives_right_logs_however_late_transfers_end_and_whatever_memory_loses(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(lane_module, "LEAST_STORED_BLOCKS", rng.choice([1, 3, 8]))
    rig = random_rig(rng, tier_entries=rng.choice([1, 6, 30, 200]))
    haste, decay = rng.choice([0.05, 0.5, 1]), rng.choice([0, 0, 0.1])

    def meanwhile(lane):
        worker = rig.workers[lane]
        if worker.transfers and rng.random() < haste:
            rig.end_transfer(lane)
        if worker.memory and rng.random() < decay:
            del worker.memory[rng.choice(list(worker.memory))]

    play_any_mix(rig, rng, meanwhile)
    assert decay or rig.crashes or not lost_blocks(rig)
    for lane, worker in rig.workers.items():
        pool, successor = lane.tier.pool, HostTier("", lane.tier.pool.size, lane.tier.record, Journal())
        assert pool.available == pool.size and not worker.transfers
        assert successor.pool.idle == pool.idle and successor.pool.block_of == pool.block_of
        if not decay:
            assert all(worker.memory[entry][0] == digest for digest, entry in pool.block_of.items())


@pytest.mark.parametrize(("length", "cached"), [(41, 40), (40, 39)])
def test_conversations_that_take_turns_compute_only_what_is_new(length, cached):
    for entries in (100, 0):
        rig = Rig(limits(blocks=24, tier_entries=entries))
        [worker] = rig.workers.values()
        for seed in range(5):
            answer(rig, prompt(seed, length))
        rows, turns = worker.rows, [answer(rig, prompt(seed, length)) for seed in range(5)]
        hit = cached * bool(entries)
        assert [(turn.cached_tokens, turn.restored_tokens) for turn in turns] == [(hit, hit or None)] * 5
        assert worker.rows - rows == 5 * (length + 1 - hit)


def test_a_prefix_with_another_salt_is_not_restored():
    rig = Rig(limits(blocks=12, tier_entries=100))
    answer(rig, prompt(0), cache_salt="one")
    assert [answer(rig, prompt(0), cache_salt=salt).restored_tokens for salt in ("two", "one")] == [0, 40]


def test_only_the_request_concerned_waits_for_a_load_and_nobody_for_a_store():
    rig = Rig(limits(blocks=60, budget=64, tier_entries=100))
    answer(rig, prompt(0))
    rig.crash(*rig.workers)
    choices = [rig.submit(f"choice {number}", prompt(0), 2) for number in range(3)]
    other = rig.submit("other", prompt(1), 60)
    steps_without_transfers(rig, 50)
    [worker] = rig.workers.values()
    assert other.generated == 50 and not any(choice.generated for choice in choices)
    assert [transfer.is_load for transfer, _ in worker.transfers] == [True, False, False]
    rig.run()
    assert [(each.cached_tokens, each.restored_tokens) for each in choices] == [(40, 40), (40, 0), (40, 0)]


def test_a_preempted_request_comes_back_without_a_prefill():
    rig = Rig(limits(blocks=30, budget=64, tier_entries=100))
    first, second = (rig.submit(f"r{seed}", prompt(seed), 75) for seed in range(2))
    rig.run()
    [worker] = rig.workers.values()
    assert second.preemptions == 1 and output_of(second) == expected_output(second.request)
    assert worker.rows < 2 * (41 + 74) + 4 and first.cached_tokens == second.cached_tokens == 0


def test_an_entry_is_found_only_once_it_is_whole():
    rig = Rig(limits(blocks=30, budget=64, tier_entries=100))
    sequence = rig.submit("first", prompt(0), 9)
    steps_without_transfers(rig, 4)
    [(lane, worker)] = rig.workers.items()
    assert worker.transfers and lane.offloaded(sequence, []) == [] and not any(lane.tier.record)
    rig.end_transfer(lane)
    assert len(lane.offloaded(sequence, [])) == 10


def test_a_missing_entry_is_a_miss_and_is_stored_anew():
    rig = Rig(limits(blocks=12, tier_entries=100))
    answer(rig, prompt(0))
    [worker] = rig.workers.values()
    del worker.memory[3], worker.memory[7]
    hits = []
    for _ in range(2):
        rig.crash(*rig.workers)
        hits.append((answer(rig, prompt(0)).cached_tokens, lost_blocks(rig)))
    assert hits == [(12, 7), (40, 0)]


def test_the_blocks_of_a_request_whose_logits_were_not_finite_do_not_outlive_the_worker():
    rig = Rig(limits(budget=64, tier_entries=100))
    sequence = rig.submit("faulty", prompt(0), 9)
    rig.step()
    sequence.fail(LOGITS_NOT_FINITE)
    rig.run()
    rig.crash(*rig.workers)
    assert answer(rig, prompt(0)).cached_tokens == 0


def test_the_prefix_used_longest_ago_makes_way_from_its_end_also_after_a_restart():
    rig = Rig(limits(blocks=12, tier_entries=26))
    for seed in (0, 1, 0):
        answer(rig, prompt(seed))
    rig.crash(*rig.workers)
    answer(rig, prompt(2))
    [lane] = rig.workers
    assert [len(lane.offloaded(each, [])) for each in rig.scheduler.sequences.values()] == [10, 6, 10, 10]


def test_a_request_goes_to_the_group_whose_host_memory_has_its_prefix():
    rig = Rig(limits(blocks=12, budget=64, tier_entries=100), workers=3)
    for seed in range(3):
        rig.submit(f"first {seed}", prompt(seed), 2)
    rig.run()
    for lane in list(rig.workers):
        rig.crash(lane)
    assert [answer(rig, prompt(seed)).restored_tokens for seed in (2, 0, 1)] == [40] * 3


def test_a_commit_has_only_the_notes_that_changed():
    rig = Rig(limits(tier_entries=10_000))
    answer(rig, prompt(0))
    assert {len(notes) <= 10 * ENTRY_NOTE.size for _, _, notes in rig.scheduler.journal.patches} == {True}
