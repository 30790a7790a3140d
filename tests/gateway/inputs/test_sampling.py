"""What budgets, token filters, named scores and loop detection become, and which are refused."""

import pytest

from fourstroke.common.tokens import unpack_ids
from fourstroke.gateway.api.chat.body import ChatBody
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.gateway.api.messages.body import MessagesBody
from fourstroke.gateway.api.responses.body import ResponsesBody
from fourstroke.gateway.protocol.errors import ApiError
from tests.gateway.toy import READ_FILE, Front, assistant, function, user
from tests.support.chat_files import VOCAB_SIZE, write_chat_files

HI = {"messages": [user("Hi")]}
BUDGET = {"thinking_token_budget": 9}
ENABLED = {"thinking": {"type": "enabled", "budget_tokens": 5}}
LOOPS = {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}}


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    folder = tmp_path_factory.mktemp("toy")
    write_chat_files(folder)
    return Front(folder)


@pytest.mark.parametrize(
    ("shape", "fields", "expected"),
    [
        (ChatBody, HI | BUDGET, (9, True)),
        (ChatBody, HI | ENABLED, (5, True)),
        (ChatBody, HI | ENABLED | BUDGET, (9, True)),
        (ChatBody, HI | {"thinking_token_budget": 0}, (0, True)),
        (ChatBody, HI | ENABLED | {"thinking_token_budget": -1}, None),
        (ChatBody, HI | {"thinking_token_budget": 10**30}, None),
        (ChatBody, HI | BUDGET | {"reasoning_effort": "none"}, None),
        (
            ChatBody,
            {"messages": [user("Hi"), assistant("So")], "continue_final_message": True} | BUDGET,
            None,
        ),
        (MessagesBody, HI | ENABLED | {"max_tokens": 99}, (5, True)),
        (ResponsesBody, {"input": "Hi"} | BUDGET, (9, True)),
        (CompletionBody, {"prompt": "Hi"} | BUDGET, (9, False)),
        (CompletionBody, {"prompt": "Hi<think>abc"} | BUDGET, (6, True)),
        (CompletionBody, {"prompt": "<think>" + "a" * 20} | BUDGET, (0, True)),
        (CompletionBody, {"prompt": "<think>a</think>b"} | BUDGET, (9, False)),
        (CompletionBody, {"prompt": "<|user|>Why <think>?<|assistant|>"} | BUDGET, (9, False)),
    ],
)
def test_a_budget_follows_the_prompt(front, shape, fields, expected):
    sampling = front.jobs(shape, **fields)[0].request.sampling
    budget = sampling.thinking_budget
    assert ((budget.tokens, budget.open) if sampling.HasField("thinking_budget") else None) == expected


def test_a_budget_knows_the_tags(front):
    find = front.model.vocabulary.find
    [job] = front.jobs(**HI, **BUDGET, tools=[function(READ_FILE)])
    budget = job.request.sampling.thinking_budget
    assert budget.closing == [find("</think>")] and budget.tool_format == job.decoding.tool_format > 0
    [job] = front.jobs(CompletionBody, prompt=[find(letter) for letter in "a<think>bc"], **BUDGET)
    assert job.request.sampling.thinking_budget.tokens == 7


def test_a_bad_word_is_barred_with_a_space_before_it_and_without(front):
    vocabulary = front.model.vocabulary
    words = front.jobs(**HI, bad_words=["ab", " ab", "\n", "<|user|>"])[0].request.sampling.bad_words
    assert [vocabulary.decode(unpack_ids(word)) for word in words] == [
        *("ab", " ab", "\n", " \n", "<|user|>", " <|user|>")
    ]
    assert list(unpack_ids(words[4])) == [vocabulary.find("<|user|>")]


@pytest.mark.parametrize(
    ("shape", "fields", "words"),
    [
        (ChatBody, {"thinking_token_budget": -2}, "-1"),
        (ChatBody, {"allowed_token_ids": []}, "at least 1"),
        (ChatBody, {"allowed_token_ids": [1, 2**40]}, "vocabulary"),
        (ChatBody, {"bad_words": [""]}, "at least 1"),
        (ChatBody, {"bad_words": ["a"] * 1025}, "1024"),
        (ChatBody, {"bad_words": ["a" * 5000, "b" * 5000]}, "16384"),
        (ChatBody, {"logprob_token_ids": [1]}, "asks for logprobs"),
        (ChatBody, {"logprob_token_ids": [VOCAB_SIZE], "logprobs": True}, "vocabulary"),
        (ChatBody, {"logprob_token_ids": [1] * 257, "logprobs": True}, "256"),
        (ChatBody, {"logprob_token_ids": [*range(256)], "logprobs": True}, "at most 131072"),
        (CompletionBody, {"logprob_token_ids": [1], "logprobs": 0, "max_tokens": 0}, "only output"),
        (CompletionBody, BUDGET | {"structured_outputs": {"choice": ["a"]}}, "raw prompt"),
        (ChatBody, {"repetition_detection": {"max_pattern_size": 2}}, "min_count"),
        (ChatBody, {"repetition_detection": {"min_pattern_size": 2}}, "cannot exceed"),
        (ChatBody, {"repetition_detection": {"max_pattern_size": 1025, "min_count": 2}}, "1024"),
        (MessagesBody, LOOPS | {"max_tokens": 1}, "not support"),
        (ResponsesBody, LOOPS, "not support"),
    ],
)
def test_a_mistake_is_named(front, shape, fields, words):
    with pytest.raises(ApiError) as refusal:
        front.jobs(
            shape, context=1 << 20, **HI, prompt=None if shape is ResponsesBody else "<think>", **fields
        )
    assert refusal.value.param.startswith(next(iter(fields))) and words in refusal.value.message
