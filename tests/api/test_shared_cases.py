"""The model-labelled cases of tests/cases, against running servers."""

import json
from pathlib import Path

import pytest
from openai.types import Completion

from tests.api.client import CHAT, HI, REPLAY, join_chunks, lines_of, read_events, read_message


def cases(name):
    found = json.loads((Path(__file__).parents[1] / "cases" / name).read_text("utf-8"))["cases"]
    return pytest.mark.parametrize("case", found, ids=lambda case: case["name"])


@cases("requests.json")
def test_request(either, case):
    body, expect = {"model": "served", **case.get("body", {})}, case["expect"]
    response = either.post(
        case["path"],
        content=case.get("raw_body") or json.dumps(body),
        headers={"Content-Type": "application/json", **case.get("headers", {})},
    )
    assert response.status_code == expect["status"], response.text
    if expect["status"] != 200:
        error = response.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        assert (error["param"] or "").startswith(expect.get("param", ""))
        assert expect.get("mentions", "") in error["message"].lower()
        assert either.chat(max_tokens=1)["finish_reason"]
    elif body.get("stream"):
        chunks = read_events(lines_of(response))
        assert join_chunks(chunks)["finish_reason"]
        assert bool(chunks[-1].get("usage")) == ("stream_options" in body)
    else:
        reply = response.json()
        assert all(choice["finish_reason"] for choice in reply["choices"])
        assert reply["usage"]["completion_tokens"] > 0
        if case["path"] == CHAT:
            read_message(reply)
        elif not body.get("echo"):  # the SDK's type has no room for the first token's null
            Completion.model_validate(reply, strict=True)


@cases("output_parsing.json")
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_parsing(either, case, stream):
    message = either.chat(
        REPLAY,
        stream,
        messages=HI,
        chat_template_kwargs={"enable_thinking": case["thinking"]},
        **{name: case.get(name) for name in ("tools", "stop", "output", "ended_by")},
    )
    # As JSON, because Python holds 1, 1.0 and True equal.
    assert json.dumps(message, sort_keys=True) == json.dumps(case["expect"], sort_keys=True)
