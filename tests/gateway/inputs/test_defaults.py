"""generation_config.json supplies what a request leaves out, or is refused by name."""

import pytest

from fourstroke.common.checkpoint import demo_folder
from fourstroke.common.errors import StartupError
from fourstroke.gateway.api.chat.body import ChatBody
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.gateway.api.messages.body import MessagesBody
from fourstroke.gateway.api.responses.body import ResponsesBody
from fourstroke.gateway.protocol.errors import ApiError
from tests.gateway.toy import Front, user
from tests.support.chat_files import edit_json
from tests.support.saved_tokenizers import write_bytes_tokenizer

CONTEXT = 100
BODIES = {
    ChatBody: {"messages": [user("Hi")]},
    CompletionBody: {"prompt": "0123456789"},
    MessagesBody: {"messages": [user("Hi")], "max_tokens": 50},
    ResponsesBody: {"input": "Hi"},
}
PROMPT = 20  # tokens of the chats


def front_with(folder, file="generation_config.json", **config):
    edit_json(write_bytes_tokenizer(folder) / file, **config)
    return Front(folder)


def job_of(front, shape=ChatBody, **fields):
    return front.jobs(shape, CONTEXT, **BODIES[shape] | fields)[0]


@pytest.mark.parametrize("shape", BODIES)
@pytest.mark.parametrize(
    ("config", "rule", "value"),
    [
        ({"presence_penalty": 2.0}, "presence_penalty", 2),
        ({"frequency_penalty": 0.5}, "frequency_penalty", 0.5),
        ({"top_k": 20.0}, "top_k", 20),
        ({"min_new_tokens": 3}, "min_tokens", 3),
        ({"do_sample": True, "temperature": 0.5}, "temperature", 0.5),
        ({"do_sample": False, "temperature": 0.5}, "temperature", 0),
    ],
    ids=str,
)
def test_a_default_holds_until_the_request_says_otherwise(tmp_path, shape, config, rule, value):
    front = front_with(tmp_path, **config)
    for fields, expected in (({}, value), ({rule: None}, value), ({rule: 0}, 0), ({rule: 1}, 1)):
        assert getattr(job_of(front, shape, **fields).request.sampling, rule) == expected


@pytest.mark.parametrize(
    ("config", "shape", "fields", "bounds"),
    [
        ({"max_new_tokens": 5}, ChatBody, {}, (0, 5)),
        ({"max_new_tokens": 5}, ResponsesBody, {}, (0, 5)),
        ({"max_new_tokens": 5}, CompletionBody, {}, (0, 5)),
        ({"max_new_tokens": 50}, CompletionBody, {}, (0, 16)),
        ({"max_new_tokens": 5}, ChatBody, {"max_tokens": 9}, (0, 9)),
        ({"max_new_tokens": 5}, ChatBody, {"min_tokens": 7}, (7, 7)),
        ({"max_new_tokens": 5, "max_length": 30}, ChatBody, {}, (0, 5)),
        ({"max_length": 30, "min_length": 24}, ChatBody, {}, (24 - PROMPT, 30 - PROMPT)),
        ({"max_length": 12}, ChatBody, {}, (0, CONTEXT - PROMPT)),
        ({"max_length": 20}, CompletionBody, {}, (0, 16)),
        ({"min_new_tokens": 9}, ChatBody, {"max_tokens": 2}, (2, 2)),
    ],
    ids=str,
)
def test_the_length_of_the_output(tmp_path, config, shape, fields, bounds):
    job = job_of(front_with(tmp_path, **config), shape, **fields)
    assert (job.request.sampling.min_tokens, job.request.max_tokens) == bounds
    assert job.decoding.min_tokens == bounds[0]


def test_stop_strings_are_a_default(tmp_path):
    front = front_with(tmp_path, stop_strings=["###"])
    assert job_of(front).decoding.stop == job_of(front, MessagesBody).decoding.stop == ["###"]
    assert job_of(front, stop=[]).decoding.stop == []
    assert job_of(front, MessagesBody, stop_sequences=["x"]).decoding.stop == ["x"]


def test_config_json_counts_only_without_a_generation_config(tmp_path):
    assert job_of(front_with(tmp_path, "config.json", temperature=0.5)).request.sampling.temperature == 0.5
    assert job_of(front_with(tmp_path)).request.sampling.temperature == 1


@pytest.mark.parametrize(
    "config",
    [
        *({"num_beams": 4}, {"typical_p": 0.9}, {"no_repeat_ngram_size": 3}, {"suppress_tokens": [5]}),
        *({"bad_words_ids": [[1, 2]]}, {"forced_bos_token_id": 0}, {"do_sample": "false"}),
        *({"max_new_tokens": 0}, {"presence_penalty": 3}),
    ],
    ids=str,
)
def test_what_cannot_be_honoured_is_named(tmp_path, config):
    with pytest.raises(StartupError, match=r"generation_config\.json") as refusal:
        front_with(tmp_path, **config)
    assert next(iter(config)) in str(refusal.value)


OWN = {"temperature": 0.5, "top_k": 7, "max_new_tokens": 5, "eos_token_id": 200}


def chosen_front(tmp_path, own=OWN, choice="auto", **overrides):
    """The choice may also be the fields of a folder's generation_config.json."""
    edit_json(write_bytes_tokenizer(tmp_path) / "generation_config.json", **own)
    if isinstance(choice, dict):
        (tmp_path / "other").mkdir()
        edit_json(tmp_path / "other/generation_config.json", **choice)
        choice = str(tmp_path / "other")
    return Front(tmp_path, generation_config=choice, override_generation_config=overrides)


@pytest.mark.parametrize(
    ("choice", "overrides", "expected"),
    [
        ("auto", {}, (0.5, 7, 5, 9)),
        ("auto", {"temperature": 0.25, "top_k": None}, (0.25, 0, 5, 9)),
        ("auto", {"max_new_tokens": 6}, (0.5, 7, 6, 6)),
        ("vllm", {}, (1, 0, CONTEXT - PROMPT, 9)),
        ("vllm", {"top_k": 3}, (1, 3, CONTEXT - PROMPT, 9)),
        ({"top_k": 2, "max_new_tokens": 8}, {}, (1, 2, 8, 8)),
        ({"top_k": 2, "max_new_tokens": 8}, {"max_new_tokens": 30}, (1, 2, 30, 9)),
    ],
    ids=str,
)
def test_the_operator_chooses_defaults_and_a_ceiling(tmp_path, choice, overrides, expected):
    front = chosen_front(tmp_path, OWN, choice, **overrides)
    plain, asking = job_of(front).request, job_of(front, max_tokens=9).request
    assert (plain.sampling.temperature, plain.sampling.top_k, plain.max_tokens, asking.max_tokens) == expected
    assert 200 in plain.end_tokens


@pytest.mark.parametrize("shape", BODIES)
def test_no_field_gets_past_the_ceiling(tmp_path, shape):
    request = job_of(chosen_front(tmp_path, max_new_tokens=3), shape, min_tokens=10).request
    assert (request.sampling.min_tokens, request.max_tokens) == (3, 3)


def test_an_override_outranks_what_the_checkpoint_says_in_other_words(tmp_path):
    own = {"do_sample": False, "num_beams": 4}
    request = job_of(chosen_front(tmp_path, own, temperature=0.5, num_beams=None, eos_token_id=[9])).request
    assert request.sampling.temperature == 0.5 and 9 in request.end_tokens


@pytest.mark.parametrize(
    ("choice", "overrides", "words"),
    [
        ("auto", {"temperature": -1}, "temperature in --override-generation-config"),
        ("vllm", {"max_new_tokens": "many"}, "max_new_tokens in --override-generation-config"),
        ("auto", {"max_tokens": 5}, "no field 'max_tokens'; did you mean max_new_tokens"),
        ("auto", {"num_beams": 2}, "--override-generation-config has num_beams 2"),
        ("auto", {"eos_token_id": [1, 10**6]}, "eos_token_id in --override-generation-config"),
        ("vlm", {}, "--generation-config cannot be 'vlm'"),
        ({"top_p": 3}, {}, "top_p in .*/other/generation_config.json"),
    ],
    ids=str,
)
def test_a_bad_choice_is_named(tmp_path, choice, overrides, words):
    with pytest.raises(StartupError, match=words):
        chosen_front(tmp_path, OWN, choice, **overrides)


def test_every_default_of_transformers_may_be_written_out(tmp_path):
    from transformers import GenerationConfig

    request = job_of(front_with(tmp_path, **GenerationConfig._get_default_generation_params())).request
    assert (request.sampling.temperature, request.max_tokens) == (0, CONTEXT - PROMPT)


def test_the_demo_samples_carefully_whichever_release_built_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURSTROKE_CACHE_DIR", str(tmp_path))
    demo_folder().mkdir()
    sampling = job_of(front_with(demo_folder(), eos_token_id=257)).request.sampling
    assert (sampling.temperature, sampling.top_p) == pytest.approx((0.2, 0.9))


def test_a_whole_number_may_be_written_with_a_point(tmp_path):
    front = front_with(tmp_path)
    numbers = {"max_tokens": 3, "n": 1, "top_k": 4, "seed": -5, "priority": 2, "min_tokens": 1, "logprobs": 2}
    doubles = {name: float(number) for name, number in numbers.items()}
    assert job_of(front, CompletionBody, prompt=[1.0, 2.0], stop_token_ids=[7.0], **doubles) == job_of(
        front, CompletionBody, prompt=[1, 2], stop_token_ids=[7], **numbers
    )
    for wrong in (3.5, "3.5", True, -1.0):
        with pytest.raises(ApiError, match="max_tokens"):
            job_of(front, max_tokens=wrong)
