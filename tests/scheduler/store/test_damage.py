"""Whatever is damaged in Redis, a scheduler starts, drops only that, and gives right answers.

FUZZ_SECONDS=600 goes on with further seeds for that long.
"""

import itertools
import os
import random
import time
from math import inf

import pytest

from fourstroke.common.tokens import pack_ids
from fourstroke.scheduler.store import layout, redis_store
from fourstroke.scheduler.store.redis_store import Deposed, Stale
from tests.scheduler.paper import expected_output, limits, output_of
from tests.scheduler.policy.test_pauses import settle
from tests.scheduler.policy.test_properties import check_result, submit_random
from tests.scheduler.store.test_record import LANE, TIER, Succession, on_a_loop, restore_sample

LEAST_SEEDS = 45
SECONDS = float(os.environ.get("FUZZ_SECONDS", 0))
KEYS = [layout.META, layout.LEASE, layout.QUEUE, layout.RUNNING, layout.CULPRITS]
KEYS += [layout.CACHED + LANE, layout.TIER + TIER]
ODD = [
    b"",
    b"0",
    b"-1",
    b"01",
    b"nan",
    b"inf",
    b"1e300",
    b"0.5",
    b"9" * 5000,
    b"\xff" * 24,
    b"\xff" * 28,
    b"\n",
]


def mutate(rng, value, others=()):
    start = rng.randint(0, len(value))
    stop = min(start + rng.randint(1, 9), len(value))
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in value[start : start + 1])
    return rng.choice(
        [
            value[:start] + flipped + value[start + 1 :],
            value[:start] + flipped + value[start + 1 :],
            value[:start],
            value[:start] + value[stop:],
            value[:stop] + value[start:],
            value[:start] + b"\xff" * (stop - start) + value[stop:],
            value + rng.randbytes(rng.randint(1, 9)),
            rng.randbytes(len(value)),
            rng.choice([*ODD, *others]),
        ]
    )


def damage(rng, client):
    """Changes one key. Returns it, and the member if only one was changed."""
    keys = sorted({*client.keys(), *map(str.encode, KEYS)})
    key = rng.choice(keys)
    kind, member = client.type(key), None
    if kind == b"none" or rng.random() < 0.2:
        client.delete(key)
        junk = rng.choice(ODD)
        commands = [("SET", junk), ("HSET", junk, junk), ("ZADD", inf, junk), ("RPUSH", junk), ("DEL",)]
        name, *arguments = rng.choice(commands)
        client.execute_command(name, key, *arguments)
    elif kind == b"string":
        others = [client.get(each) for each in keys if client.type(each) == kind]
        client.set(key, mutate(rng, client.get(key), others))
    elif kind == b"hash":
        member, value = rng.choice(sorted(client.hgetall(key).items()))
        client.hdel(key, member)
        renamed = rng.random() < 0.4
        client.hset(key, *((mutate(rng, member), value) if renamed else (member, mutate(rng, value))))
    elif kind == b"zset":
        member = rng.choice(client.zrange(key, 0, -1))
        client.zrem(key, member)
        client.zadd(
            key, {rng.choice([member, mutate(rng, member)]): rng.choice([0, 1, 0.5, -inf, inf, 1e300])}
        )
    if (key.decode(), member) == (layout.META, b"layout") and (client.hget(key, member) or b"").isdigit():
        client.hset(key, member, 0)  # a higher number is a later release's record, which is refused
    return key.decode(), member


class Fuzzed(Succession):
    async def look_and_take_over(self):
        held, _ = await self.store.look()
        assert not held
        await self.take_over(expire_lease=False)

    async def commit(self):
        """As the leader's loop would."""
        try:
            await self.term.committer.commit()
        except Stale:
            await self.term.committer.commit()


async def busy_rig(rng, redis_url, client):
    rig = Fuzzed(limits(rng.randint(10, 24), seqs=3, tier_entries=rng.choice([0, 20])), redis_url, client)
    await rig.take_over()
    for number in range(rng.randint(2, 6)):
        submit_random(rig, rng, f"r{number}", tenant=rng.choice("ab"))
        for _ in range(rng.randrange(8)):
            rig.step()
        await rig.commit()
    return rig, {name: each.request for name, each in rig.scheduler.sequences.items()}


async def finish(rig, rng, requests):
    for name, each in requests.items():
        rig.scheduler.submit(each, pack_ids(rig.published.get(name, [])))
    for name in list(rig.scheduler.unclaimed):
        rig.scheduler.release(name)
    fresh = submit_random(rig, rng, "fresh")
    rig.run(most_steps=5000)
    await rig.commit()
    check_result(fresh)
    for name, each in requests.items():
        assert output_of(rig.scheduler.sequences[name]) == rig.published[name] == expected_output(each)


async def damage_between_leaders(rng, redis_url, client):
    rig, requests = await busy_rig(rng, redis_url, client)
    client.delete(layout.LEASE)
    harmed = {damage(rng, client) for _ in range(rng.randint(1, 4))}
    await rig.look_and_take_over()
    if (layout.QUEUE, None) not in harmed:
        for name, each in requests.items():
            if not harmed & {(layout.REQUEST + name, None), (layout.QUEUE, name.encode())}:
                kept = rig.scheduler.sequences[name]
                assert (kept.request, output_of(kept)) == (each, rig.published.get(name, []))
    await finish(rig, rng, requests)
    return rig


async def damage_under_a_leader(rng, redis_url, client):
    rig, requests = await busy_rig(rng, redis_url, client)
    rig.reads_back = False
    for _ in range(rng.randint(1, 4)):
        damage(rng, client)
    for _ in range(5):
        rig.step()
    try:
        await rig.commit()
    except Deposed:
        await rig.take_over()
    if rng.random() < 0.5:
        await rig.take_over()
    await finish(rig, rng, requests)
    return rig


async def damage_a_record_without_checksums(rng, redis_url, client):
    """Its tokens cannot be checked, but it must not stop a scheduler."""
    rig = Fuzzed(limits(blocks=40), redis_url, client)
    restore_sample(client)
    for _ in range(rng.randint(1, 4)):
        damage(rng, client)
    await rig.look_and_take_over()
    fresh = rig.submit("fresh", [1, 2, 3], 9, cache_salt="fresh")
    settle(rig)
    await rig.commit()
    check_result(fresh)
    return rig


@pytest.mark.timeout(SECONDS + 600)
@on_a_loop
async def test_a_scheduler_starts_and_serves_whatever_is_damaged(redis_url, client, monkeypatch):
    monkeypatch.setattr(redis_store, "_PATIENCE_SECONDS", 60)  # a long run meets a busy machine
    deadline = time.monotonic() + SECONDS
    scenes = damage_between_leaders, damage_under_a_leader, damage_a_record_without_checksums
    for seed in itertools.takewhile(
        lambda n: n < LEAST_SEEDS or time.monotonic() < deadline, itertools.count()
    ):
        client.flushall()
        try:
            rig = await scenes[seed % len(scenes)](random.Random(seed), redis_url, client)
        except Exception as error:
            error.add_note(f"With seed {seed}.")
            raise
        await rig.store.close()
    print(f"{seed + 1} seeds")
