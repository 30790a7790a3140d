"""What one key's holder can learn of another's requests, and what `serve` writes to a disk."""

import hashlib
import os
import signal
from pathlib import Path

import openai
import pytest

from tests.api import models
from tests.api.client import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Client
from tests.api.conftest import serving
from tests.gateway.toy import user
from tests.support.disks import on_disk
from tests.support.server import eventually

FIRST, SECOND = "first,key", "second-key"


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    flags = ("--api-key", FIRST, SECOND, "--response-purge-interval", "1")
    variables = {"VLLM_USE_V1": "1", "FOURSTROKE_SCHEDULER_LISTEN": ""}
    with serving(
        models.write_random(tmp_path_factory.mktemp("m")), *flags, key=FIRST, env=variables
    ) as client:
        yield client


@pytest.fixture(scope="module")
def second(first):
    with Client(first.server, first.folder, SECOND) as client:
        yield client


def responses_of(client, key):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=key, max_retries=0).responses


def test_half_a_key_opens_nothing_and_an_unread_variable_is_named_once(first):
    assert first.get("/v1/models").status_code == 200
    assert first.get("/v1/models", headers={"Authorization": "Bearer first"}).status_code == 401
    assert first.server.log.count("Ignoring VLLM_USE_V1") == 1


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, MESSAGES, RESPONSES])
def test_cached_prompts_are_private_to_a_key(first, second, path):
    def cached(client, **fields):
        text = hashlib.sha512(path.encode()).hexdigest()  # it shares no block with another route's
        body = {"prompt": text, "max_tokens": 1} if path == COMPLETIONS else {"messages": [user(text)]}
        body = {"input": text, "max_output_tokens": 1} if path == RESPONSES else body | {"max_tokens": 1}
        usage = client.ask(path, **body, **fields)["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    for fields in ({}, {"cache_salt": "shared"}):
        assert cached(first, **fields) == 0 and cached(first, **fields) > 100
        assert cached(second, **fields) == 0 and cached(second, **fields) > 100


@pytest.mark.parametrize("stream", [False, True])
def test_a_stored_response_is_private_to_its_key_in_either_header(first, second, stream):
    body = {"input": "Hi", "max_output_tokens": 1}
    response = first.events(RESPONSES, **body)[-1]["response"] if stream else first.ask(RESPONSES, **body)
    path, unknown = f"{RESPONSES}/{response['id']}", "resp_" + "0" * 32
    for method in ("GET", "DELETE"):
        refused, absent = (second.request(method, each) for each in (path, f"{RESPONSES}/{unknown}"))
        assert (refused.status_code, refused.text) == (404, absent.text.replace(unknown, response["id"]))
    error = second.refusal(RESPONSES, **body, previous_response_id=response["id"], stream=stream)
    assert error["code"] == "previous_response_not_found"
    [asked] = first.get(f"{path}/input_items").json()["data"]
    assert second.get(f"{path}/input_items").status_code == 404
    for route in (RESPONSES, f"{RESPONSES}/input_tokens"):
        referring = body | {"input": [{"type": "item_reference", "id": asked["id"]}]}
        assert first.ask(route, **referring) and second.refusal(route, 404, **referring)
    assert second.get(path, headers={"x-api-key": FIRST}).status_code == 404
    assert second.get(path, headers={"Authorization": "", "x-api-key": FIRST}).json() == response


def test_a_conversation_survives_the_loss_of_its_root_and_of_every_redis(first):
    responses, options = responses_of(first, FIRST), {"input": "Go on.", "max_output_tokens": 2}
    root = responses.create(**options)
    child = responses.create(**options, previous_response_id=root.id)
    whole = responses.create(**options, previous_response_id=child.id, store=False).usage.input_tokens
    responses.delete(root.id)
    pids = first.server.pids()
    for name in ("redis", "response-redis"):
        os.kill(pids[name], signal.SIGKILL)
    assert responses.retrieve(child.id) == child
    assert responses.create(**options, previous_response_id=child.id).usage.input_tokens == whole
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(root.id)


def test_only_stored_responses_reach_the_disk_and_a_deleted_one_leaves_it(first):
    folder = Path(first.server.redis_url.removeprefix("unix://")).parent
    (leftover := folder / "temp-rewriteaof-1.aof").write_text("as a killed rewrite leaves it")
    os.kill(first.server.pids()["response-redis"], signal.SIGKILL)
    first.chat(messages=[user("a chat")], max_tokens=1)
    first.ask(RESPONSES, input="a secret", store=False, max_output_tokens=1)
    stored = first.ask(RESPONSES, input="a keeper", max_output_tokens=1)
    written = on_disk(folder)
    assert stored["id"].encode() in written and not leftover.exists()
    assert not [word for word in (b"fourstroke:request", b"a secret", FIRST.encode()) if word in written]
    first.delete(f"{RESPONSES}/{stored['id']}")
    eventually(lambda: stored["id"].encode() not in on_disk(folder), 30, "the response to leave the disk")
