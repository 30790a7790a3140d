import pytest

from fourstroke.scheduler.policy.admission import MAX_OVERTAKEN
from fourstroke.scheduler.policy.sequence import CRASHES_BEFORE_FAILURE
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, FINISH_ERROR, FINISH_LENGTH, Sampling
from tests.scheduler.paper import Rig, expected_output, limits, output_of, request


def prompt(length, kind=0):
    """Prompts of one kind are prefixes of each other."""
    return [kind % 50, kind // 50, *(7 * position % 50 for position in range(length - 2))]


def rows(rig):
    return sum(worker.rows for worker in rig.workers.values())


def test_a_long_prompt_is_chunked_and_the_next_step_is_sent_before_the_last_returns():
    rig = Rig(limits(budget=16))
    rig.submit("a", prompt(40), 3)
    rig.send()
    [queue] = rig.queues.values()
    assert [list(batch.counts) for batch in queue] == [[16], [16]]
    rig.run()
    assert [list(batch.counts) for batch in rig.batches] == [[16], [16], [8], [1], [1], []]


def test_a_step_names_only_what_changed():
    rig = Rig(limits(blocks=300, budget=2000))
    rig.submit("a", prompt(1000), 20)
    rig.run()
    assert max(batch.ByteSize() for batch in rig.batches[1:]) < 20


def test_a_long_prefill_starves_neither_decodes_nor_short_prompts():
    rig = Rig(limits(blocks=1000, budget=16))
    decoding = rig.submit("decoding", prompt(4, 1), 200)
    rig.step()
    long = rig.submit("long", prompt(2000, 2), 1)
    for _ in range(10):
        rig.step()
    short = rig.submit("short", prompt(12, 3), 1)
    for _ in range(4):
        rig.step()
    assert short.finish and not long.finish
    assert decoding.generated == 15


def test_short_prompts_do_not_starve_a_long_one():
    rig = Rig(limits(blocks=1000, budget=16))
    long = rig.submit("long", prompt(160), 1)
    for step in range(22):
        rig.submit(f"short{step}", prompt(15, 50 + step), 1)
        rig.step()
    assert long.finish


@pytest.mark.parametrize(("length", "cached"), [(3, 0), (18, 16), (16, 15), (17, 16)])
def test_a_repeated_prompt_computes_little_more_than_its_last_token(length, cached):
    rig = Rig(limits())
    first = rig.submit("a", prompt(length), 1)
    rig.run()
    second = rig.submit("b", prompt(length), 1)
    rig.run()
    assert (first.cached_tokens, second.cached_tokens) == (0, cached)
    assert rows(rig) == 2 * length - cached
    assert any(batch.copy_sources for batch in rig.batches) == bool(cached % 4)


def test_generated_blocks_serve_the_next_turn():
    rig = Rig(limits())
    first = rig.submit("a", prompt(6), 20)
    rig.run()
    second = rig.submit("b", [*first.tokens, 1, 2], 1)
    rig.run()
    assert second.cached_tokens == 24


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    rig = Rig(limits(blocks=100, seqs=32))
    sequences = [rig.submit(f"r{n}", [*prompt(100), n], 1) for n in range(24)]
    bystander = rig.submit("bystander", prompt(3, 9), 1)
    rig.step()
    assert bystander.finish
    rig.run()
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [100] * 23
    assert rows(rig) == 100 + 24 + 3


def test_salts_keep_caches_apart():
    rig = Rig(limits())
    sequences = [
        rig.submit(f"r{n}", prompt(9), 1, cache_salt=salt) for n, salt in enumerate(["", "x", "y", "x"])
    ]
    rig.run()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, 8]


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    rig = Rig(limits(blocks=9))

    def cached(name, tokens):
        sequence = rig.submit(name, tokens, 1)
        rig.run()
        return sequence.cached_tokens

    assert [cached("old", prompt(17, 1)), cached("new", prompt(17, 2)), cached("used", prompt(17, 1))] == [
        0,
        0,
        16,
    ]
    cached("evicting", prompt(9, 3))
    assert [cached("kept", prompt(17, 1)), cached("shortened", prompt(17, 2))] == [16, 8]


def test_prompt_scores_are_complete_on_a_cache_hit():
    rig = Rig(limits())
    for name in "ab":
        sequence = rig.submit(name, prompt(37), 0, prompt_logprobs=0)
        rig.run()
        assert [score.rank for score in sequence.prompt_scores] == list(range(1, 37))
        assert (sequence.finish, sequence.generated) == (FINISH_LENGTH, 0)


def test_a_late_result_after_the_end_token_is_dropped():
    end = expected_output(request("a", prompt(5), 9))[2]
    rig = Rig(limits())
    sequence = rig.submit("a", prompt(5), 9, end_tokens=[end])
    rig.run()
    assert sequence.finish == FINISH_END_TOKEN
    assert output_of(sequence) == expected_output(sequence.request)
    assert rows(rig) == len(sequence.tokens)  # one more than was needed


def test_lower_priority_values_run_first():
    rig = Rig(limits(seqs=1))
    for name, priority in [("late", 5), ("usual", 0), ("urgent", -1), ("usual too", 0)]:
        rig.submit(name, prompt(3), 2, priority=priority)
    rig.run()
    order = [arrival.request.id for batch in rig.batches for arrival in batch.arrivals]
    assert order == ["urgent", "usual", "usual too", "late"]


@pytest.mark.parametrize(("length", "output"), [(8, 200), (100, 100), (300, 20), (20, 380)])
def test_ten_times_the_cache_finishes_with_bounded_recomputation(length, output):
    rig = Rig(limits(blocks=100, seqs=64, budget=64))
    count = -(-10 * 400 // (length + output))
    sequences = [rig.submit(f"r{n}", prompt(length, 50 + n), output) for n in range(count)]
    rig.run()
    assert all(output_of(sequence) == expected_output(sequence.request) for sequence in sequences)
    assert rows(rig) < 1.5 * count * (length + output)
    assert max(sequence.preemptions for sequence in sequences) <= 5


def test_a_large_request_is_overtaken_only_so_often():
    rig = Rig(limits(blocks=20))
    rig.submit("running", prompt(4), 8)
    rig.step()
    large = rig.submit("large", prompt(78, 1), 1)
    for n in range(1000):
        rig.submit(f"small{n}", prompt(3, 50 + n), 6)
        rig.step()
        if large.finish:
            break
    assert large.finish and large.overtaken == MAX_OVERTAKEN


def test_requests_go_to_their_cached_prefix_or_else_to_the_least_loaded_lane():
    rig = Rig(limits(blocks=300, budget=1000), workers=2)
    firsts = [rig.submit(f"first{n}", prompt(600, n), 3) for n in range(2)]
    rig.send()
    lanes = [sequence.allocation.lane for sequence in firsts]
    assert lanes[0] != lanes[1]
    rig.run()
    seconds = [rig.submit(f"second{n}", prompt(610, n), 3) for n in (1, 0)]
    rig.send()
    assert [sequence.allocation.lane for sequence in seconds] == lanes[::-1]


def test_a_request_that_no_remaining_worker_can_hold_fails_by_name():
    rig = Rig(limits(blocks=4))
    long, capped = rig.submit("long", prompt(40), 1), rig.submit("capped", prompt(10), 100)
    rig.run()
    assert (long.finish, long.error) == (
        FINISH_ERROR,
        "No worker that is left can hold 40 tokens of context.",
    )
    assert (capped.finish, len(capped.tokens)) == (FINISH_LENGTH, 16)


@pytest.mark.parametrize("position", [0, 21, 45])
@pytest.mark.parametrize("workers", [1, 2])
def test_a_request_that_kills_workers_fails_alone(position, workers):
    rig = Rig(limits(blocks=200, seqs=16), workers)
    neighbours = [rig.submit(f"r{n}", prompt(30, n), 40, sampling=Sampling(seed=n)) for n in range(6)]
    poison = rig.submit("poison", prompt(30, 7), 40)
    rig.fatal["poison"] = position
    rig.run()
    assert poison.finish == FINISH_ERROR and "crashed" in poison.error
    assert rig.crashes == CRASHES_BEFORE_FAILURE == 3
    assert all(output_of(sequence) == expected_output(sequence.request) for sequence in neighbours)


def test_kills_from_outside_fail_nobody():
    rig = Rig(limits(blocks=200, budget=32))
    sequences = [rig.submit(f"r{n}", prompt(100 * n + 5, n), 60) for n in range(3)]
    for kill in range(30):
        for _ in range(1 + kill * 7 % 11):
            rig.step()
        rig.send()
        rig.crash(*rig.workers)
    rig.run()
    assert all(output_of(sequence) == expected_output(sequence.request) for sequence in sequences)


def test_kills_right_after_each_start_do_not_reach_a_suspect():
    rig = Rig(limits())
    sequence = rig.submit("a", prompt(5), 3)
    for _ in range(4 * CRASHES_BEFORE_FAILURE):
        [lane] = rig.workers
        rig.scheduler.plan([lane], trials=False)
        rig.crash(lane)
    rig.run()
    assert output_of(sequence) == expected_output(sequence.request)


def test_drafts_count_against_the_budget_and_leave_room_for_prefills():
    rig = Rig(limits(blocks=400, budget=20, draft_tokens=5))
    for number in range(4):
        rig.submit(f"r{number}", prompt(3, number), 100)
    rig.step()
    rig.step()
    rig.submit("long", prompt(500, 9), 1)
    rig.step()
    rig.step()
    assert [list(batch.counts) for batch in rig.batches[1:]] == [[5] * 4, [5] * 4, [3, 3, 3, 3, 8]]


def test_a_pipeline_is_kept_full_with_groups_that_take_turns():
    rig = Rig(limits(blocks=400, seqs=6, budget=32, pipeline_stages=3))
    for number in range(6):
        rig.submit(f"r{number}", prompt(3, number), 20)
    for _ in range(10):
        rig.step()
    assert [list(batch.slots) for batch in rig.batches[1:]] == [[0, 1], [2, 3], [4, 5]] * 3
    rig.send()
    assert [len(queue) for queue in rig.queues.values()] == [4]
