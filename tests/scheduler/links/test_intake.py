"""What the scheduler accepts from a gateway."""

import pytest

from fourstroke.scheduler.links.intake import GatewayLink
from fourstroke.scheduler.policy import sequence
from fourstroke.scheduler.settings import SchedulerSettings
from fourstroke.v1.request_pb2 import FINISH_ERROR, RoutedExperts
from fourstroke.v1.scheduler_pb2 import REFUSAL_BUSY, REFUSAL_INVALID, Claim, Submission, SubmitRequest
from tests.scheduler.paper import limits, request
from tests.scheduler.store.test_record import Succession, on_a_loop


async def verdicts(redis_url, client, *submissions, routed_experts_bytes=0, **settings):
    rig, link = Succession(limits(), redis_url, client), GatewayLink()
    await rig.take_over()
    intake = rig.term.intake
    intake._settings = SchedulerSettings(**settings)
    intake.max_model_len, intake.vocab_size, intake.routed_experts_bytes = 40, 50, routed_experts_bytes
    intake.handle(link, SubmitRequest(submissions=[Submission(requests=each) for each in submissions]))
    await rig.term.committer.commit()
    await rig.store.close()
    return {verdict.id: verdict for verdict in link.outbox.next.verdicts}


@on_a_loop
async def test_a_request_that_was_reckoned_for_a_longer_context_needs_only_its_prompt_to_fit(
    redis_url, client
):
    told = await verdicts(
        redis_url, client, [request("fits", range(39), 900)], [request("long", range(40), 1)]
    )
    assert not told["fits"].refusal
    assert (told["long"].refusal, told["long"].reason) == (
        REFUSAL_INVALID,
        "The request needs 41 tokens of context; the limit is 40.",
    )


@on_a_loop
async def test_the_routed_experts_of_a_submission_s_prompts_are_bounded(redis_url, client):
    starts = {"whole": 0, "end": 14, "streamed": None}
    submissions = [
        [request(name + n, range(30), 1, routed_experts_start=start) for n in ("", "2")]
        for name, start in starts.items()
    ]
    told = await verdicts(redis_url, client, *submissions, routed_experts_bytes=8 << 20)
    assert [bool(told[name].refusal) for name in starts] == [True, False, False]
    assert "480 MiB" in told["whole"].reason and "routed_experts_prompt_start" in told["whole"].reason


@pytest.mark.parametrize("limit", [{"max_queued_requests": 60}, {"max_queued_tokens": 600}])
@on_a_loop
async def test_a_tenant_that_fills_the_queue_leaves_room_for_the_others(limit, redis_url, client):
    tenants = "abcdef"
    floods = [[request(f"{each}{n}", range(10), 1, tenant=each)] for each in tenants for n in range(70)]
    told = await verdicts(redis_url, client, *floods, **limit)
    accepted = [sum(not told[f"{each}{n}"].refusal for n in range(70)) for each in tenants]
    assert accepted == [60, 20, 10, 6, 4, 2]
    assert told["a60"].refusal == REFUSAL_BUSY and "--max-queued-" in told["a60"].reason


@on_a_loop
async def test_only_its_own_link_pauses_a_request_and_only_while_it_lasts(redis_url, client):
    rig, owner, other = Succession(limits(), redis_url, client), GatewayLink(), GatewayLink()
    await rig.take_over()
    handle, claims = rig.term.intake.handle, [Claim(request=request("a", range(9), 30))]
    handle(owner, SubmitRequest(claims=claims, paused={"unknown": True}))
    handle(other, SubmitRequest(paused={"a": True}))
    assert rig.step() and not rig.scheduler.paused
    handle(owner, SubmitRequest(paused={"a": True}))
    handle(other, SubmitRequest(paused={"a": False}))
    while rig.step():
        pass
    assert not rig.scheduler.sequences["a"].finish
    handle(other, SubmitRequest(claims=claims))
    rig.run()
    await rig.store.close()


def test_routed_experts_never_outgrow_a_redis_string():
    growing = sequence.Sequence(request("a", [1], 1 << 20, routed_experts_start=0))
    for position in (600_000, 700_000):
        assert not growing.finish
        growing.add_routed_experts(
            RoutedExperts(first_position=position, positions=1, layers=78, chosen=8, id_bytes=1)
        )
    assert growing.finish == FINISH_ERROR and "384 MiB" in growing.error
