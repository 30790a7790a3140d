"""The deltas of one call, between the detoks and its client."""

import asyncio

from fourstroke.gateway.engine.jobs import MOST_UNREAD, Job, OutputCollector
from fourstroke.v1.detok_pb2 import Decoding, Delta
from fourstroke.v1.request_pb2 import Progress, Request, Sampling


def job(name, choice=0, **fields):
    return Job(Request(id=name, sampling=Sampling(choice=choice), **fields), Decoding())


def delta(token):
    return Delta(progress=Progress(tokens=[token]))


def read(outputs):
    return [(index, each.progress.tokens[0]) for index, each in asyncio.run(outputs.read())]


def test_jobs_are_paused_once_while_their_client_is_behind_and_nothing_is_lost():
    said = []
    outputs = OutputCollector([job("a"), job("b", 1)], None, lambda *words: said.append(words))
    for token in range(2 * MOST_UNREAD):
        assert not said or token > MOST_UNREAD
        outputs.deliver(0, delta(token))
    assert said == [("a", True), ("b", True)]
    assert read(outputs) == [(0, token) for token in range(2 * MOST_UNREAD)]
    assert said[2:] == [("a", False), ("b", False)]


def test_a_choice_is_not_read_before_its_prompt_has_been_scored():
    jobs = [job("a", prompt_logprobs=0), job("b", 1), job("c", prompt_logprobs=0), job("d", 1)]
    outputs = OutputCollector(jobs, None, None)
    for token, index in enumerate([1, 3, 2, 1, 3]):
        outputs.deliver(index, delta(token))
    assert read(outputs) == [(2, 2), (3, 1), (3, 4)]
    outputs.deliver(0, delta(5))
    assert read(outputs) == [(0, 5), (1, 0), (1, 3)]
