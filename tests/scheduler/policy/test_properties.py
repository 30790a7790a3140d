import random

import pytest

from fourstroke.scheduler.policy.block_pool import BlockPool
from fourstroke.scheduler.policy.tenants import Account
from fourstroke.v1.request_pb2 import FINISH_ERROR, Sampling
from tests.scheduler.paper import Rig, expected_output, limits, output_of


def seeds(quick, total):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))]


def submit_random(rig, rng, name, **fields):
    """Prompts branch off a few stems, so that they share prefixes of all lengths."""
    context = rig.limits.max_model_len
    stem = random.Random(rng.randrange(3)).choices(range(50), k=context)
    prompt = stem[: rng.randint(1, context // 2)] + rng.choices(range(50), k=rng.choice([0, 0, 1, 5]))
    return rig.submit(
        name,
        prompt,
        rng.choice([0, 1, rng.randint(1, context - len(prompt))]),
        end_tokens=rng.sample(range(50), rng.choice([0, 2])),
        sampling=Sampling(seed=rng.randrange(2)),
        priority=rng.choice([0, 0, 0, -1, 1]),
        logprobs=rng.choice([None, 0]),
        prompt_logprobs=rng.choice([None, None, 0]),
        **fields,
    )


def random_rig(rng, tier_entries=0, **options):
    shape = limits(rng.randint(8, 30), rng.choice([2, 4, 8]), rng.randint(1, 10), rng.choice([1, 3, 16, 64]))
    speculations = [
        (0, 0, 0),
        (0, 0, 0),
        (3, 0, 0),
        (3, 0, 1),
        (5, 4, 1),
    ]  # none, ngram, and two kinds of mtp
    shape.draft_tokens, shape.lookahead, shape.identity.block_overlap = rng.choice(speculations)
    shape.pipeline_stages = rng.choice([0, 0, 2, 3])
    shape.tier_entries = tier_entries
    return Rig(shape, workers=rng.randint(1, 2), **options)


def check_result(sequence):
    request = sequence.request
    assert output_of(sequence) == expected_output(request)
    if request.HasField("logprobs"):
        assert [score.rank for score in sequence.scores] == [
            *range(sequence.prompt_length, len(sequence.tokens))
        ]
    if request.HasField("prompt_logprobs"):
        assert [score.rank for score in sequence.prompt_scores] == [*range(1, sequence.prompt_length)]


@pytest.mark.parametrize("seed", range(250))
def test_any_mix_of_arrivals_aborts_and_crashes_gives_right_logs_and_frees_everything(seed):
    rng = random.Random(seed)
    play_any_mix(random_rig(rng), rng)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_steps_are_said_to_take_the_logs_stay_right(seed):
    rng = random.Random(seed)

    def timer(batch):
        return (1 + sum(batch.counts)) * 10 ** rng.uniform(-4, 1)

    play_any_mix(random_rig(rng, pace=rng.choice(["auto", 1e-6, 0.1]), timer=timer), rng)


@pytest.mark.parametrize("seed", seeds(quick=16, total=60))
def test_any_mix_of_tenants_pauses_and_cache_resets_gives_right_logs_and_frees_everything(seed):
    rng = random.Random(seed)
    rig = random_rig(rng, rng.choice([0, 0, 30]), timer=lambda batch: 10 ** rng.uniform(-2, 1))
    scheduler = rig.scheduler

    def meanwhile(lane):
        chance, name = rng.random(), rng.choice(["unknown", *scheduler.sequences])
        if chance < 0.1:
            tenant, weight = rng.choice([("a", 1), ("b", 3), ("c", 0.1)])
            salt = rng.choice(["", tenant])
            submit_random(rig, rng, f"t{rng.random()}", tenant=tenant, weight=weight, cache_salt=salt)
        elif chance < 0.2:
            scheduler.pause(name)
        elif chance < 0.3 and scheduler.paused:
            scheduler.resume(rng.choice(sorted(scheduler.paused)))
        elif chance < 0.31:
            scheduler.reset_cache()
        elif chance < 0.6 and rig.workers[lane].transfers:
            rig.end_transfer(lane)
        assert all(
            allocation.leaving for each, allocation in lane.allocations() if each.id in scheduler.paused
        )

    play_any_mix(rig, rng, meanwhile)
    for name in list(scheduler.sequences):
        scheduler.release(name)
    assert not scheduler.tenants.accounts and scheduler.tenants.total == Account()


def play_any_mix(rig, rng, meanwhile=lambda lane: None):
    for event in range(300):
        lane, chance = rng.choice(list(rig.workers)), rng.random()
        meanwhile(lane)
        if chance < 0.1:
            submit_random(rig, rng, f"r{event}")
        elif chance < 0.13 and rig.scheduler.sequences:
            released = rig.scheduler.sequences[rng.choice(list(rig.scheduler.sequences))]
            rig.scheduler.release(released.id)
            if rng.random() < 0.5:  # its gateway comes back
                rig.scheduler.submit(released.request)
        elif chance < 0.135:
            rig.crash(lane)
        elif rig.queues[lane]:
            rig.finish_step(lane)
        if rng.random() < 0.8:
            rig.send()
        rig.audit()
    for name in sorted(rig.scheduler.paused):
        rig.scheduler.resume(name)
    rig.run(most_steps=10_000)

    for sequence in rig.scheduler.sequences.values():
        assert sequence.finish != FINISH_ERROR
        check_result(sequence)
    for lane, worker in rig.workers.items():
        assert lane.pool.available == lane.pool.size
        assert not lane.running and not worker.residents
    assert not rig.scheduler.waiting.sequences


@pytest.mark.parametrize("seed", range(30))
def test_the_pool_agrees_with_a_plain_list_in_order_of_use(seed):
    rng, pool = random.Random(seed), BlockPool(12)
    tables, contents, by_age = [], {}, []
    for _ in range(300):
        chain = [bytes([rng.randrange(4)])]
        chain += [chain[0] + bytes([depth]) for depth in range(rng.randrange(4))]
        known = pool.match(chain)
        assert [contents[block] for block in known] == chain[: len(known)]
        assert len(known) == len(chain) or chain[len(known)] not in contents.values()
        if rng.random() < 0.5 and pool.available >= len(chain):
            pool.hold(known)
            by_age = [block for block in by_age if block not in known]
            for digest in chain[len(known) :]:
                evicts = not pool.free
                block = pool.take()
                assert all(block not in table for table in (*tables, known))
                assert not evicts or block == by_age.pop(0)
                contents.pop(block, None)
                if digest not in contents.values():
                    contents[block] = digest
                pool.index(block, digest)
                known.append(block)
            tables.append(known)
        elif tables:
            pool.release(table := tables.pop(rng.randrange(len(tables))))
            unheld = [block for block in reversed(table) if all(block not in other for other in tables)]
            by_age += [block for block in unheld if block in contents]
        assert list(pool.idle) == by_age
        assert pool.available == pool.size - len({block for table in tables for block in table})
