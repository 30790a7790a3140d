"""Requests within the limit on bytes that would cost far more than their size."""

import json
import random

import pytest

from fourstroke.gateway.api.chat.body import ChatBody
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.gateway.http.bodies import parse_body
from fourstroke.gateway.inputs.prompts.vocabulary import MOST_BLANKS
from fourstroke.gateway.protocol import jsontext
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.settings import GatewaySettings
from tests.gateway.toy import Front, user
from tests.support.chat_files import write_chat_files
from tests.support.published import glm_folder


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_chat_files(folder)
    return Front(folder, max_expanded_bytes=1_000_000)


def test_a_body_of_empty_arrays_is_refused_before_it_is_parsed():
    with pytest.raises(ApiError, match="--max-json-values") as refusal:
        parse_body(b'{"messages": [' + b"[]," * 500_000 + b"not even JSON", ChatBody, GatewaySettings())
    assert refusal.value.status == 413


@pytest.mark.parametrize("seed", range(20))
def test_what_is_inside_strings_is_not_counted(seed, monkeypatch):
    monkeypatch.setattr(jsontext, "_SCANNED_BYTES", 7)
    draw = random.Random(seed)
    texts = ["".join(draw.choices('[{,"\\é', k=draw.randrange(12))) for _ in range(30)]
    data = json.dumps([{text: text} for text in texts], ensure_ascii=bool(seed % 2)).encode()
    weight = 29 + 31 * jsontext.CONTAINER_WEIGHT
    assert [jsontext.has_more_values(data, limit) for limit in (weight - 1, weight)] == [True, False]


@pytest.mark.parametrize("field", ["stop_token_ids", "logit_bias"])
def test_lists_of_tokens_count_for_each_choice(front, field):
    ids = range(200)
    fields = {field: dict.fromkeys(map(str, ids), 1) if field == "logit_bias" else list(ids)}
    assert len(front.jobs(messages=[user("Hi")], n=16, **fields)) == 16
    with pytest.raises(ApiError, match="--max-expanded-bytes"):
        front.jobs(messages=[user("Hi")], n=128, **fields)


@pytest.mark.parametrize("before", [0, 1, MOST_BLANKS - 1, MOST_BLANKS])
def test_a_run_of_white_space_has_a_limit(front, before):
    blanks = " \n" * (MOST_BLANKS // 2)
    with pytest.raises(ApiError, match="white-space characters in a row"):
        front.jobs(CompletionBody, prompt=f"{'a' * before}{blanks} b")
    with pytest.raises(ApiError, match="context"):
        front.jobs(CompletionBody, prompt=f"{'a' * before}{blanks}b")


def test_a_template_may_not_multiply_a_tool_by_its_mentions():
    tool = {
        "type": "function",
        "function": {"name": "f", "description": "word " * 20_000},
        "defer_loading": True,
    }
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    mentions = [{"type": "tool_reference", "name": "f"}] * 10_000
    messages = [
        user("Hi"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": mentions},
    ]
    with pytest.raises(ApiError, match=r"they make over \d+ characters \(--max-body-bytes\)"):
        Front(glm_folder(), max_body_bytes=1 << 20).jobs(messages=messages, tools=[tool])
