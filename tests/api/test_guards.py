"""Keys, limits, the queue and keep-alives."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.api.client import CHAT, COMPLETIONS, ENDLESS, HI, MESSAGES, RESPONSES, read_events
from tests.gateway.toy import user
from tests.support.server import eventually

OPEN = {"/health", "/ready", "/live", "/metrics", "/ping", "/load", "/version"}


@pytest.fixture
def stranger(guarded):
    with httpx.Client(base_url=guarded.url, trust_env=False) as client:
        yield client


@contextlib.contextmanager
def occupied(client):
    """The server's only slot is taken for as long as the block runs."""
    with client.opened(COMPLETIONS, **ENDLESS, priority=-9) as lines:
        next(line for line in lines if line.startswith("data:"))
        yield
    whole_queue = {"prompt": "a", "max_tokens": 1, "n": 4}
    eventually(lambda: client.post(COMPLETIONS, json=whole_queue).is_success, what="an empty queue")


def test_every_route_but_the_probes_and_metrics_needs_a_key(guarded, stranger):
    paths = guarded.get("/openapi.json").json()["paths"]
    assert len(paths) > 10
    for path, methods in (paths | {"/openapi.json": ["get"]}).items():
        for method in methods:
            assert stranger.request(method, path).status_code == (200 if path in OPEN else 401)
    assert stranger.post(MESSAGES).json()["error"]["type"] == "authentication_error"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer second-key"}, 200),
        ({"Authorization": "bearer first-key"}, 200),
        ({"x-api-key": "first-key"}, 200),
        ({"x-api-key": "first-key", "Authorization": "Bearer stale"}, 200),
        ({"Authorization": "Bearer first-ke"}, 401),
        ({"Authorization": "Basic first-key"}, 401),
        ({"x-api-key": ""}, 401),
        ({"x-api-key": "schlüssel".encode()}, 401),
    ],
)
def test_a_key_comes_in_either_header(stranger, headers, status):
    assert stranger.get("/v1/models", headers=headers).status_code == status


def test_cors_admits_only_the_named_origin_and_only_if_asked_for(stranger, toy):
    def admitted(client, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return client.options(CHAT, headers=headers).headers.get("access-control-allow-origin") == origin

    assert admitted(stranger, "https://app.example")
    assert not admitted(stranger, "https://other.example")
    assert not admitted(toy, "https://app.example")


@pytest.mark.parametrize("announced", [True, False])
def test_a_body_past_the_limit_gets_413(guarded, announced):
    data = json.dumps({"messages": [user("x" * 3_000_000)]}).encode()
    response = guarded.post(CHAT, content=data if announced else iter([data]))
    assert (response.status_code, "--max-body-bytes" in response.json()["error"]["message"]) == (413, True)


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"metadata": json.loads("[" * 100 + "]" * 100)}, "--max-json-depth"),
        ({"n": 129}, "--max-n"),
        ({"stop": list(map(str, range(257)))}, "--max-stop-strings"),
        ({"tools": [{"function": {"name": f"f{n}"}} for n in range(2049)]}, "--max-tools"),
        ({"structured_outputs": {"regex": "a" * 2**20}}, "--max-schema-bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_flag_that_lifts_its_limit(toy, fields, flag):
    assert flag in toy.refusal(CHAT, messages=HI, **fields)["message"]


def test_a_full_queue_gets_503_until_there_is_room(guarded):
    with occupied(guarded), contextlib.ExitStack() as waiting:
        for _ in range(3):
            waiting.enter_context(guarded.opened(COMPLETIONS, **ENDLESS))
        response = guarded.post(CHAT, json={"messages": HI, "stream": True})
        assert (response.status_code, response.headers["retry-after"].isdecimal()) == (503, True)
        assert guarded.refusal(MESSAGES, 503, messages=HI, max_tokens=1)["type"] == "overloaded_error"


@pytest.mark.parametrize(
    ("path", "body", "keep_alive"),
    [
        (CHAT, {"messages": HI, "max_tokens": 1}, ": keep-alive"),
        (COMPLETIONS, {"prompt": "a", "max_tokens": 1}, ": keep-alive"),
        (MESSAGES, {"messages": HI, "max_tokens": 1}, "event: ping"),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 1}, "event: response.in_progress"),
    ],
)
def test_keep_alives_flow_while_a_stream_is_queued(guarded, path, body, keep_alive):
    with contextlib.ExitStack() as streams:
        with occupied(guarded):
            lines = streams.enter_context(guarded.opened(path, **body))
            for _ in range(4):
                assert keep_alive in lines  # reads on to the next one
        ending = [line for line in lines if line][-1]
        assert ending == "data: [DONE]" or "message_stop" in ending or '"usage":{' in ending


def test_keep_alives_flow_during_a_prefill(guarded):
    with guarded.opened(COMPLETIONS, prompt="x" * 2000, max_tokens=1) as lines:
        assert next(lines) == ": keep-alive"
        assert read_events(lines)[-1]["choices"][0]["finish_reason"]


def test_a_lower_priority_number_leaves_the_queue_first(guarded):
    finished = []

    def finish(priority, lines):
        read_events(lines)
        finished.append(priority)

    with contextlib.ExitStack() as streams, ThreadPoolExecutor() as readers, occupied(guarded):
        for priority in (2, -1):
            request = ENDLESS | {"max_tokens": 50, "priority": priority}
            readers.submit(finish, priority, streams.enter_context(guarded.opened(COMPLETIONS, **request)))
    assert finished == [-1, 2]


def test_a_stop_string_frees_the_slot(guarded):
    [letter] = guarded.tokenize("a")
    request = ENDLESS | {"logit_bias": {letter: 100}, "stop": "a" * 40}
    assert guarded.complete(**request)["finish_reason"] == "stop"
    # This waits for the slot, and then finds in the cache how far the first request got.
    usage = guarded.ask(COMPLETIONS, prompt=ENDLESS["prompt"] + "a" * 2000, max_tokens=1)["usage"]
    assert 32 <= usage["prompt_tokens_details"]["cached_tokens"] < 1900


def test_neither_prompts_nor_keys_are_logged(guarded):
    secret = "a-private-word"
    guarded.chat(messages=[user(secret)], max_tokens=1, stop=secret, cache_salt=secret)
    guarded.refusal(CHAT, messages=[{"role": secret, "content": secret}])
    guarded.refusal(CHAT, messages=HI, structured_outputs={"regex": f"({secret}"})
    tools = [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": secret}]}]
    guarded.ask(RESPONSES, input=secret, tools=tools, max_output_tokens=1)
    log = guarded.server.log
    assert "Listening" in log
    assert not [word for word in (secret, "first-key", "Warning") if word in log]  # warnings quote values
