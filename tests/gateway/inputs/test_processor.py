"""What a request's fields become, and which requests are refused."""

import json

import pytest

from fourstroke.common.tokens import unpack_ids
from fourstroke.gateway.api.chat.body import ChatBody, ReplayBody
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.gateway.http.bodies import parse_body
from fourstroke.gateway.protocol.errors import ApiError, ContextOverflow
from fourstroke.gateway.settings import GatewaySettings
from tests.gateway.toy import READ_FILE, Front, function, user
from tests.support.chat_files import VOCAB_SIZE, write_chat_files

HI = [user("Hi")]


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_chat_files(folder)
    return Front(folder, max_tools=3, max_schema_bytes=500, max_expanded_bytes=100_000)


def test_the_checkpoint_supplies_defaults_and_every_end_token(front):
    request = front.jobs(messages=HI)[0].request
    assert (request.sampling.temperature, request.sampling.top_p) == pytest.approx((0.7, 0.95))
    ends = {front.model.vocabulary.name(token) for token in request.end_tokens}
    assert ends == {"<|endoftext|>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"}
    assert front.jobs(messages=HI, ignore_eos=True, stop_token_ids=[7])[0].request.end_tokens == [7]


@pytest.mark.parametrize(
    ("fields", "rule", "value"),
    [
        ({"top_k": -1}, "top_k", 0),
        ({"top_k": 10**30}, "top_k", 0),
        ({"top_k": 5}, "top_k", 5),
        ({"top_p": 1}, "top_p", 0),
        ({"top_p": 0}, "temperature", 0),
        ({"temperature": 1e-300}, "temperature", 0),
        ({"repetition_penalty": 1}, "repetition_penalty", 0),
        ({"repetition_penalty": 1.5}, "repetition_penalty", 1.5),
        ({"presence_penalty": -2}, "presence_penalty", -2),
        ({"frequency_penalty": 0.5}, "frequency_penalty", 0.5),
        ({"min_p": 0.25}, "min_p", 0.25),
        ({"min_tokens": 3}, "min_tokens", 3),
        ({"seed": -1}, "seed", 2**64 - 1),
        ({"seed": 2**64 - 1}, "seed", 2**64 - 1),
        ({"logit_bias": {"5": 1e9, "6": -3}}, "logit_bias", {5: 100, 6: -3}),
    ],
)
def test_sampling_fields_reach_the_worker(front, fields, rule, value):
    assert getattr(front.jobs(messages=HI, **fields)[0].request.sampling, rule) == value


def test_each_prompt_and_choice_is_a_job_of_its_own(front):
    jobs = front.jobs(CompletionBody, prompt=[[1, 2], [3]], n=2, priority=-4, cache_salt="s")
    found = [
        (list(unpack_ids(j.request.prompt)), j.request.sampling.choice, j.decoding.context) for j in jobs
    ]
    assert found == [([1, 2], 0, [1, 2]), ([1, 2], 1, [1, 2]), ([3], 0, [3]), ([3], 1, [3])]
    assert len({job.request.id for job in jobs}) == 4
    assert {(job.request.priority, job.request.cache_salt) for job in jobs} == {(-4, "s")}
    assert jobs[0].request.sampling.seed != front.jobs(CompletionBody, prompt=[1, 2])[0].request.sampling.seed


def test_max_tokens_is_clipped_to_the_room_left(front):
    def room(length, **fields):
        return front.jobs(CompletionBody, context=20, prompt=[1] * length, **fields)[0].request.max_tokens

    assert (room(2), room(2, max_tokens=10**30), room(19), room(20, max_tokens=0)) == (16, 18, 1, 0)
    for length, fields in ((20, {}), (21, {"max_tokens": 0})):
        with pytest.raises(ContextOverflow):
            room(length, **fields)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "missing"),
        ({"messages": [user(3)]}, "messages[0].content", "string or a valid list"),
        ({"messages": [user([{"type": "text"}])]}, "messages[0].content[0].text", "required"),
        ({"messages": [user([{"type": "text", "text": 1}])]}, "messages[0].content[0].text", "string"),
        ({"messages": [user([{"type": "input_audio"}])]}, "messages[0].content", "input_audio"),
        ({"messages": ["Hi"]}, "messages[0]", "object"),
        ({"tools": [function({})]}, "tools[0].function.name", "required"),
        ({"tools": [function({"name": "two words"})]}, "tools", "two words"),
        ({"tools": [function(READ_FILE)] * 4}, "tools", "--max-tools"),
        ({"tools": [function({"name": "f", "parameters": {"title": "x" * 500}})]}, "tools", "--max-schema"),
        ({"response_format": {"type": "json_schema", "pad": "x" * 500}}, "response_format", "--max-schema"),
        ({"tool_choice": "any"}, "tool_choice", "'required'"),
        ({"temperature": "one"}, "temperature", "number"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"stream": "true"}, "stream", "boolean"),
        ({"top_p": 1.01}, "top_p", "less than or equal to 1"),
        ({"top_k": -2}, "top_k", "-1"),
        ({"seed": 2**64}, "seed", "less than"),
        ({"n": 0}, "n", "1"),
        ({"n": 129}, "n", "--max-n"),
        ({"n": 100, "messages": [user("x" * 300)]}, "n", "--max-expanded-bytes"),
        ({"stop": ["x"] * 257}, "stop", "--max-stop-strings"),
        ({"stop": "x" * 1025}, "stop", "--max-stop-length"),
        ({"stop_token_ids": [VOCAB_SIZE]}, "stop_token_ids", "vocabulary"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "token ids"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs", "--max-logprobs"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"prompt_logprobs": 0, "stream": True}, "prompt_logprobs", "streamed"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens", "exceed"),
        ({"use_beam_search": True}, "use_beam_search", "not support"),
        ({"chat_template": "{{ 1 }}"}, "chat_template", "not support"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages", "request itself"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message", "both"),
    ],
)
def test_a_mistake_is_named(front, fields, param, words):
    with pytest.raises(ApiError) as refusal:
        front.jobs(**{"messages": HI} | fields)
    assert (refusal.value.status, refusal.value.param) == (400, param)
    assert words in refusal.value.message


@pytest.mark.parametrize(
    ("shape", "fields", "param"),
    [
        (CompletionBody, {"prompt": ""}, "prompt"),
        (CompletionBody, {"prompt": [[1], []]}, "prompt"),
        (CompletionBody, {"prompt": [1, -1]}, "prompt[1]"),
        (CompletionBody, {"prompt": [[1]] * 9, "n": 128}, "prompt"),
        (CompletionBody, {"prompt": "a", "suffix": "b"}, "suffix"),
        (CompletionBody, {"prompt": "a", "best_of": 3}, "best_of"),
        (ReplayBody, {"messages": HI}, "output"),
        (ReplayBody, {"messages": HI, "output": [VOCAB_SIZE]}, "output"),
        (ReplayBody, {"messages": HI, "output": "a", "logprobs": True}, "logprobs"),
    ],
)
def test_mistakes_on_the_other_routes(front, shape, fields, param):
    with pytest.raises(ApiError) as refusal:
        front.jobs(shape, **fields)
    assert refusal.value.param == param


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"temperature": NaN}', "not valid JSON"),
        (b'{"a": "\xff"}', "not valid JSON"),
        (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "--max-json-depth"),
        (b"[" * 1_000_000, "--max-json-depth"),
    ],
    ids=range(6),
)
def test_a_body_that_is_no_usable_json(data, words):
    with pytest.raises(ApiError, match=words):
        parse_body(data, ChatBody, GatewaySettings())


def test_only_unpaired_surrogates_are_replaced():
    data = json.dumps({"messages": [user("\ud83d 😀 \\ud83d \ude00\ud83d😀")]}).encode()
    assert (
        parse_body(data, ChatBody, GatewaySettings()).messages[0].content
        == "\ufffd 😀 \\ud83d \ufffd\ufffd😀"
    )
