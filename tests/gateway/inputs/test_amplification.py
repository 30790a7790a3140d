"""Requests within the limit on bytes that would cost far more than their size."""

import json
import random

import pytest

from fourstroke.common.formats.base import to_json
from fourstroke.common.markup import MOST_CHARACTERS
from fourstroke.gateway.api.chat.body import ChatBody, ReplayBody
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.gateway.api.messages.body import MessagesBody
from fourstroke.gateway.api.messages.tools import ClientTool
from fourstroke.gateway.http.bodies import parse_body
from fourstroke.gateway.inputs import tokenizing
from fourstroke.gateway.inputs.prompts.vocabulary import MOST_BLANKS
from fourstroke.gateway.protocol import jsontext
from fourstroke.gateway.protocol.errors import ApiError
from fourstroke.gateway.settings import GatewaySettings
from tests.fuzz.bodies import SHAPES
from tests.gateway.toy import Front, user
from tests.support.chat_files import write_chat_files
from tests.support.hostile import HOSTILE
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
    weight = 29 + 30 * jsontext.KEY_WEIGHT + 31 * jsontext.CONTAINER_WEIGHT
    assert jsontext.count_values(data, weight) == weight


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


def test_only_unpaired_surrogates_are_mended():
    data = rb'["\\ud83d", "\\\ud83d", "\ud83e\uDD14\udd14", "' + b"\\" * 9001 + rb'ud83d"]'
    assert jsontext.parse_json(data) == ["\\ud83d", "\\\ufffd", "🤔\ufffd", "\\" * 4500 + "\ufffd"]


@pytest.fixture(scope="module")
def glm():
    return Front(glm_folder())


def _send(front, name):
    path, data, _status = HOSTILE[name]()
    body = parse_body(data, SHAPES[path], front.settings)
    return front.processor.process(body.to_request(), "id", 8192)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("mentions_of_a_long_tool", "over 16777216 characters"),
        ("mentions_among_many_tools", "100000 tool references times 2048 tools"),
        ("long_namespace_of_many_tools", "at most 256 characters"),
        ("arrays_inside_arguments", "over 4194304 JSON values"),
        ("replay_for_each_choice", "--max-tokenize-tokens"),
        ("longest_tokens_to_replay", "over 16777216 bytes"),
        ("blanks_to_replay", "white-space characters in a row"),
        ("blanks_in_a_bad_word", "white-space characters in a row"),
    ],
)
def test_one_part_of_a_request_may_not_multiply_another(glm, name, cause):
    with pytest.raises(ApiError, match=cause):
        _send(glm, name)


def test_a_tool_is_described_once_however_often_it_is_added(front, monkeypatch):
    described, describe = [], ClientTool.definition
    monkeypatch.setattr(ClientTool, "definition", lambda *given: described.append(1) or describe(*given))
    additions = [{"type": "tool_addition", "tool": {"name": "f"}}] * 50
    assert front.jobs(MessagesBody, messages=[user(additions)], tools=[{"name": "f"}], max_tokens=1)
    assert len(described) == 1


def test_system_messages_may_not_multiply_their_own_length(front):
    with pytest.raises(ApiError, match="9000 system messages times their 2700000 characters"):
        front.jobs(messages=[{"role": "system", "content": "a" * 300}] * 9000)


def test_a_table_of_wrong_values_makes_few_errors(front):
    with pytest.raises(ApiError, match="logit_bias: It may have at most 262144 entries"):
        front.jobs(CompletionBody, prompt="Hi", logit_bias=dict.fromkeys(range(300_000), ""))


def test_the_prompts_of_a_batch_add_up(front, monkeypatch):
    monkeypatch.setattr(tokenizing, "MOST_BATCH_TOKENS", 100)
    assert len(front.jobs(CompletionBody, prompt=["a" * 50] * 2)) == 2
    with pytest.raises(ApiError, match="over 100 tokens in all"):
        front.jobs(CompletionBody, prompt=["a" * 50] * 3)


def test_indented_json_breaks_off_at_the_longest_prompt():
    assert len(to_json([[0] * 100_000], indent=10_000)) < 1.01 * MOST_CHARACTERS


def test_a_replay_refuses_a_min_tokens_that_no_job_can_hold(front):
    with pytest.raises(ApiError, match="min_tokens"):
        front.jobs(ReplayBody, messages=[user("Hi")], output="a", min_tokens=2**40)
