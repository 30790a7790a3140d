"""What becomes of a request that crashes workers, and of its retries."""

from fourstroke.scheduler.policy import culprits
from fourstroke.v1.request_pb2 import FINISH_ERROR, Sampling
from tests.scheduler.paper import Rig, expected_output, limits, output_of, request

PROMPT = list(range(30))


def test_a_retry_is_known_by_all_but_its_id_and_seed_for_a_while(monkeypatch):
    rig = Rig(limits())
    rig.submit("first", PROMPT, 9, cache_salt="key:first", trace_id="one")
    rig.fatal["first"] = 33
    rig.run()
    seconds_left = rig.scheduler.culprits.seconds_left
    retry = request("retry", PROMPT, 9, cache_salt="key:retry", trace_id="two", sampling=Sampling(seed=7))
    assert seconds_left(retry)
    assert not seconds_left(request("x", PROMPT[1:], 9, cache_salt="key:"))
    assert not seconds_left(request("x", PROMPT, 9, cache_salt="key:", prompt_logprobs=0))
    assert not seconds_left(request("x", PROMPT, 9, cache_salt="another key:"))
    later = culprits.time.time() + culprits.MEMORY_SECONDS
    monkeypatch.setattr(culprits.time, "time", lambda: later)
    assert not seconds_left(retry)


def test_the_other_choices_of_a_culprit_crash_no_more_workers():
    rig = Rig(limits(budget=8))
    choices = [rig.submit(f"c{n}", PROMPT, 9, sampling=Sampling(choice=n)) for n in range(4)]
    rig.fatal.update({each.id: 2 for each in choices})
    rig.run()
    assert [each.finish for each in choices] == [FINISH_ERROR] * 4
    assert rig.crashes == 3


def test_deaths_in_company_convict_nobody():
    rig = Rig(limits())
    sequences = [rig.submit(f"r{n}", [n, 1, 2], 9) for n in range(3)]
    for _ in range(2):
        rig.send()
        rig.crash(*rig.workers)
    assert all(sequence.suspect for sequence in sequences)
    rig.run()
    assert all(output_of(sequence) == expected_output(sequence.request) for sequence in sequences)
    assert not rig.scheduler.culprits.until
