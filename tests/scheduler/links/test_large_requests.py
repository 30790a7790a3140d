"""What a request costs the scheduler grows with what is new in it, and comes in bounded portions."""

import tracemalloc

import pytest

from fourstroke.common.rpc import submissions
from fourstroke.common.rpc.link import Outbox
from fourstroke.scheduler.links.intake import GatewayLink
from fourstroke.scheduler.policy import admission, digests
from fourstroke.scheduler.policy.sequence import Sequence
from fourstroke.scheduler.store import layout, recorder
from fourstroke.v1.request_pb2 import Sampling
from fourstroke.v1.scheduler_pb2 import REFUSAL_BUSY, REFUSAL_INVALID, Submission, SubmitRequest
from tests.scheduler.links.test_intake import verdicts
from tests.scheduler.paper import Rig, expected_output, limits, output_of, request
from tests.scheduler.policy.test_policy import prompt, rows
from tests.scheduler.store.test_record import Succession, on_a_loop


@pytest.fixture
def hashed(monkeypatch):
    calls, digest = [], digests._digest
    monkeypatch.setattr(digests, "_digest", lambda *arguments: calls.append(1) or digest(*arguments))
    return calls


async def with_intake(redis_url, client):
    rig = Succession(limits(blocks=500, budget=512), redis_url, client)
    await rig.take_over()
    rig.term.intake.max_model_len, rig.term.intake.vocab_size = 2000, 50
    return rig


def test_choices_hash_compute_and_record_their_prompt_once_although_the_first_scores_it(hashed):
    rig = Rig(limits(blocks=400, seqs=32, budget=256, tier_entries=400))
    choices = [
        rig.submit(f"c{n}", prompt(1001), 3, sampling=Sampling(seed=n), prompt_logprobs=None if n else 0)
        for n in range(32)
    ]
    rig.run()
    assert all(output_of(each) == expected_output(each.request) for each in choices)
    assert len(choices[0].prompt_scores) == 1000 and rows(rig) == 1000 + 32 * 3
    assert len(hashed) <= 251 + 32
    journal = rig.scheduler.journal
    assert sum(1 for runs in journal.notes.values() for run in runs for _ in run) < 3 * 250
    assert sum(len(notes) for _, _, notes in journal.patches) < 5 * 250 * 24


def test_shared_digests_stop_at_the_prompt_s_end_and_keep_salts_apart():
    shape = digests.BlockShape(4, 1)
    first, twin, salted = (Sequence(request("a", prompt(400), 9, cache_salt=salt)) for salt in "xxy")
    for sequence, token in ((first, 1), (twin, 2), (salted, 1)):
        sequence.append(token)
        alone = []
        digests.extend_digests(alone, sequence.cache_salt, shape, sequence.tokens)
        assert sequence.digests(shape) == alone and len(alone) == 100


def test_many_prompts_are_hashed_a_portion_at_a_time(hashed, monkeypatch):
    monkeypatch.setattr(admission, "ROUND_BYTES", 4 * 1000)
    rig = Rig(limits(blocks=400, seqs=32, budget=64))
    sequences = [rig.submit(f"r{n}", [*prompt(400), n], 1) for n in range(40)]
    rig.scheduler.admit()
    assert len(hashed) <= 3 * 101
    rig.run()
    assert rows(rig) == 400 + len(sequences)


def test_a_released_follower_is_not_kept_while_its_leader_reads_on():
    rig = Rig(limits())
    leader, _ = (rig.submit(name, prompt(200), 1) for name in ("leader", "follower"))
    rig.step()
    assert leader.allocation.followers
    rig.scheduler.release("follower")
    assert not leader.allocation.followers


def test_long_lists_are_held_once_at_about_their_size_on_the_wire():
    tokens = range(1000, 21000)
    made = request("a", [1], 9, end_tokens=tokens, sampling=Sampling(logit_bias=dict.fromkeys(tokens, 1)))
    tracemalloc.start()
    sequence = Sequence(made)
    made.id, made.sampling.seed, made.sampling.choice = "b", 5, 1
    second = Sequence(made, sequence)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert made.ByteSize() < held < 2 * made.ByteSize() and second.request == made


@pytest.mark.parametrize("last_token", [1, 50])
@on_a_loop
async def test_a_submission_in_parts_is_accepted_or_refused_whole(last_token, redis_url, client, monkeypatch):
    monkeypatch.setattr(submissions, "PART_BYTES", 1000)
    rig, link, outbox = await with_intake(redis_url, client), GatewayLink(), Outbox(SubmitRequest)
    requests = [request(f"r{n}", [*prompt(200), last_token if n == 6 else 1], 1) for n in range(7)]
    submissions.send_submission(outbox, requests)
    assert [len(part.requests) for part in outbox.next.submissions] == [2, 2, 2, 1]
    for part in outbox.next.submissions:
        assert not rig.scheduler.sequences
        rig.term.intake.handle(link, SubmitRequest(submissions=[part]))
    await rig.term.committer.commit()
    [verdict], accepted = link.outbox.next.verdicts, last_token < 50
    assert (verdict.id, verdict.refusal) == ("r0", 0 if accepted else REFUSAL_INVALID)
    assert [each.request for each in rig.scheduler.sequences.values()] == requests * accepted
    assert len(rig.term.intake.owners) == 7 * accepted
    await rig.store.close()


@on_a_loop
async def test_a_large_submission_takes_several_commits_and_holds_up_no_small_one(
    redis_url, client, monkeypatch
):
    monkeypatch.setattr(recorder, "MOST_NEW_BYTES", 3000)
    rig, link = await with_intake(redis_url, client), GatewayLink()
    large, small = [request(f"large{n}", prompt(400), 5) for n in range(8)], [request("small", [1], 5)]
    rig.term.intake.handle(
        link, SubmitRequest(submissions=[Submission(requests=each) for each in (large, small)])
    )
    seen = []
    for _ in range(4):
        rig.step()
        rig.term.committer.resend("large7")  # the rig checks that nothing is published before its commit
        await rig.term.committer.commit()
        seen.append((client.zcard(layout.QUEUE), [verdict.id for verdict in link.outbox.next.verdicts]))
    assert seen == [(3, ["small"]), (5, ["small"]), (7, ["small"]), (9, ["small", "large0"])]
    rig.run()
    await rig.term.committer.commit()
    assert all(rig.published[each.id] == expected_output(each) for each in large)
    await rig.store.close()


@on_a_loop
async def test_short_prompts_with_long_lists_fill_the_queue_too(redis_url, client):
    sizes = {"first": 700, "second": 700, "never": 1100}
    asked = [[request(name, [1], 1, end_tokens=[1] * size)] for name, size in sizes.items()]
    told = await verdicts(redis_url, client, *asked, max_queued_bytes=1000)
    assert [told[name].refusal for name in sizes] == [0, REFUSAL_BUSY, REFUSAL_INVALID]
    assert all("--max-queued-bytes" in told[name].reason for name in ("second", "never"))
