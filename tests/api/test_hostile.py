"""No request, and no crowd of them, takes more than its share of a service's memory."""

import http.client
import json
import socket

import pytest

from fourstroke.gateway.memory import WORKSPACE_BYTES
from fourstroke.gateway.settings import GatewaySettings
from tests.api.client import COMPLETIONS
from tests.support.hostile import MB
from tests.support.metrics import Metrics
from tests.support.server import eventually
from tests.support.siege import EVERY_KIND, besiege, besieged_server
from tests.support.streams import CLIENT


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with besieged_server(tmp_path_factory.mktemp("glm")) as server:
        yield server
        assert "restarting" not in server.log and "Traceback" not in server.log


def goes_on(server):
    assert CLIENT.post(server.url + COMPLETIONS, json={"prompt": "Hi", "max_tokens": 1}).is_success
    return eventually(lambda: Metrics(server.url)("fourstroke_held_bytes") == 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", EVERY_KIND)
def test_one_request_is_answered_within_the_cap(server, kind):
    request = EVERY_KIND[kind]()
    assert besiege(server, [request]).statuses == [request.status]
    assert goes_on(server)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "count"),
    [("longest_message", 40), ("most_token_ids", 60), ("longer_prompt_for_each_choice", 12)],
)
def test_a_crowd_of_large_requests_gets_503(server, kind, count):
    request = EVERY_KIND[kind]()
    toll = besiege(server, [request] * count, cap=GatewaySettings().max_held_bytes + WORKSPACE_BYTES)
    assert set(toll.statuses) == {request.status, 503}
    assert goes_on(server)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["doubling_terminals", "mentions_of_a_long_tool"])
def test_small_requests_that_swell_take_turns(server, kind):
    request = EVERY_KIND[kind]()
    assert set(besiege(server, [request] * 24, cap=WORKSPACE_BYTES + 100 * MB).statuses) == {request.status}
    assert goes_on(server)


def test_a_prompt_is_scored_once_for_all_its_choices(toy):
    def rows():
        metrics = Metrics(toy.url)
        return metrics("vllm:prompt_tokens_total") - metrics("vllm:prefix_cache_hits_total")

    asked, before = {"prompt": ["ab" * 500, "cd" * 600], "max_tokens": 1, "seed": 1}, rows()
    choices = toy.ask(COMPLETIONS, **asked, n=16, prompt_logprobs=2)["choices"]
    assert rows() - before < 2 * 2200
    alone = toy.ask(COMPLETIONS, **asked, prompt_logprobs=2)["choices"]
    assert [len(each["prompt_logprobs"]) for each in alone] == [1000, 1200]
    for choice in choices:
        assert choice["prompt_logprobs"] == choices[choice["index"] // 16 * 16]["prompt_logprobs"]
        assert (
            choice["prompt_logprobs"][-1].keys() == alone[choice["index"] // 16]["prompt_logprobs"][-1].keys()
        )
    chunks = [each["choices"][0] for each in toy.events(COMPLETIONS, **asked, n=4, echo=True, logprobs=0)]
    scores = {each["index"]: each["logprobs"]["token_logprobs"][:-1] for each in chunks}
    assert len(scores[0]) == 1000 and all(scores[index] == scores[index // 4 * 4] for index in range(8))


def test_a_stream_that_nobody_reads_is_paused_and_later_goes_on(toy):
    body = {"prompt": "Go", "max_tokens": 8000, "ignore_eos": True, "seed": 1, "n": 16, "logprobs": 20}
    data = json.dumps(body | {"stream": True, "return_token_ids": True}).encode()
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", toy.server.port))
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
        )
        eventually(lambda: Metrics(toy.url)("fourstroke_paused_requests") == 16)
        eventually(lambda: Metrics(toy.url)("vllm:kv_cache_usage_perc") == 0)
        written = Metrics(toy.url)("vllm:generation_tokens_total")
        toy.complete(prompt="Hi", max_tokens=20, ignore_eos=True)
        assert Metrics(toy.url)("vllm:generation_tokens_total") == written + 20

        counts, reply = [0] * 16, http.client.HTTPResponse(connection)
        reply.begin()
        for line in reply:
            if line.startswith(b"data: {"):
                [choice] = json.loads(line[6:])["choices"]
                counts[choice["index"]] += len(choice["token_ids"])
                if (
                    sum(counts) % 500 == 0
                    and Metrics(toy.url)("vllm:generation_tokens_total") > written + 100
                ):
                    break
        assert 0 < min(counts) <= max(counts) < 8000


def test_a_reply_that_outgrows_its_limit_fails_with_the_limits_name(guarded):
    for fields in ({"prompt": "a" * 1000, "prompt_logprobs": 20}, {"prompt": "a", "logprobs": 20, "n": 2}):
        error = guarded.refusal(COMPLETIONS, **fields, max_tokens=1000, ignore_eos=True)
        assert "--max-reply-bytes" in error["message"]
