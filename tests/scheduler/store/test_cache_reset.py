"""After a reset, no request finds a block that was computed before it."""

import asyncio

import pytest

from fourstroke.scheduler.links.intake import GatewayLink
from fourstroke.scheduler.store import layout
from fourstroke.scheduler.store.redis_store import Stale
from fourstroke.v1.scheduler_pb2 import SubmitRequest
from fourstroke.v1.worker_pb2 import RunResponse
from tests.scheduler.paper import expected_output, limits, output_of
from tests.scheduler.policy.test_pauses import settle
from tests.scheduler.policy.test_policy import prompt
from tests.scheduler.store.test_record import Succession, on_a_loop


async def warmed(redis_url, client):
    """One prompt is only in the host tier, one on the device too, and one still runs."""
    rig = Succession(limits(blocks=24, budget=64, tier_entries=60), redis_url, client)
    await rig.take_over()
    for kind in range(3):
        rig.submit(f"before{kind}", prompt(45, kind), 2 if kind < 2 else 25)
        for _ in range(8):
            rig.step()
    await rig.term.committer.commit()
    return rig


async def reset(rig):
    link = GatewayLink()
    rig.term.intake.handle(link, SubmitRequest(cache_resets=["reset"]))
    assert not link.outbox.next.verdicts
    await rig.term.committer.commit()
    assert [(verdict.id, verdict.refusal) for verdict in link.outbox.next.verdicts] == [("reset", 0)]


def cached_tokens(rig):
    found = []
    for kind in (2, 1, 0):
        sequence = rig.submit(f"after{len(rig.scheduler.sequences)}", prompt(45, kind), 1)
        settle(rig)
        assert output_of(sequence) == expected_output(sequence.request)
        found.append(sequence.cached_tokens)
    return found


@pytest.mark.parametrize("then", ["nothing", "succession at once", "succession later", "rollback"])
@on_a_loop
async def test_nothing_older_than_a_reset_is_found_and_running_requests_go_on(then, redis_url, client):
    rig = await warmed(redis_url, client)
    snapshot = {key: client.dump(key) for key in client.scan_iter()}
    running = rig.scheduler.sequences["before2"]
    assert running.allocation
    await reset(rig)
    if then != "succession at once":
        rows = rig.worker.rows + running.max_length - len(running.tokens)
        settle(rig)
        assert output_of(running) == expected_output(running.request) and rig.worker.rows <= rows
        await rig.term.committer.commit()
    if then == "rollback":
        for key, value in snapshot.items():
            client.restore(key, 9000, value, replace=True)
        with pytest.raises(Stale):
            await rig.term.committer.commit()
        await rig.term.committer.commit()
    if then != "nothing":
        await rig.take_over()
    assert cached_tokens(rig) == [0, 0, 0]
    assert cached_tokens(rig) == [44, 44, 44], "The caches work again."
    await rig.store.close()


@on_a_loop
async def test_without_a_reset_the_same_prompts_are_found(redis_url, client):
    rig = await warmed(redis_url, client)
    await rig.take_over()
    assert cached_tokens(rig) == [44, 44, 44]
    await rig.store.close()


@on_a_loop
async def test_a_reset_reaches_a_worker_that_is_away_or_just_joining(redis_url, client):
    rig = await warmed(redis_url, client)
    rig.scheduler.lose_lane(rig.lane)
    term, shape, read = (
        rig.term,
        limits(24, tier_entries=60, tier="memory", incarnation="paper"),
        rig.store.notes,
    )

    async def read_and_reset_once(lane):
        rig.store.notes, notes = read, await read(lane)
        assert notes and client.exists(layout.TIER + "memory/0")
        rig.scheduler.reset_cache()
        return notes

    rig.store.notes = read_and_reset_once
    committing = asyncio.create_task(term.committer.run())
    [lane] = await term.groups._open_lanes(shape, RunResponse(step=99, assigned_at=[bytes(8 * 24)]), "here")
    committing.cancel()
    assert not lane.pool.block_of and not lane.tier.pool.block_of
    await rig.store.close()
