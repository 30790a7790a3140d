"""Raw completions, token routes and probes."""

import pytest
from tokenizers import Tokenizer

from tests.api.client import CHAT, COMPLETIONS, HI, MESSAGES, NO_THINKING, RESPONSES
from tests.api.models import AGENT_CONTEXT, CONTEXT, REMARK
from tests.gateway.toy import user
from tests.support.checkpoints import random_tokens

GREEDY = {"temperature": 0, "ignore_eos": True}
LETTERS = {"structured_outputs": {"regex": "[a-z]{40}"}, "temperature": 1, "seed": 1, "max_tokens": 60}


@pytest.mark.parametrize("path", ["/health", "/ready", "/live"])
def test_probes(toy, path):
    assert toy.get(path).status_code == 200


def test_models(toy):
    [card] = toy.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == ("served", CONTEXT)
    assert toy.get("/v1/models/served").json() == card
    assert toy.get("/v1/models/other").status_code == 404


def test_an_unknown_route_or_method_gets_an_error_object(toy):
    assert "/v1/embeddings" in toy.refusal("/v1/embeddings", 404)["message"]
    assert "GET" in toy.get(CHAT).json()["error"]["message"]


def test_text_is_the_tokenizers_decoding_whole_and_streamed(mostly_toy):
    request = {"prompt": "Say", "max_tokens": 40, "seed": 3, "top_p": 1, "ignore_eos": True}
    choice = mostly_toy.complete(**request)
    tokenizer = Tokenizer.from_file(str(mostly_toy.folder / "tokenizer.json"))
    assert choice["text"] == tokenizer.decode(choice["token_ids"])
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (40, "length")
    *chunks, last = mostly_toy.events(COMPLETIONS, stream_options={"include_usage": True}, **request)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 40)


def test_every_form_of_prompt_means_the_same(toy):
    def texts(prompt):
        choices = toy.ask(COMPLETIONS, prompt=prompt, max_tokens=5, **GREEDY)["choices"]
        assert [choice["index"] for choice in choices] == list(range(len(choices)))
        return [choice["text"] for choice in choices]

    one, two = "First one", "<|user|>Second"
    expected = texts(one) + texts(toy.tokenize(two))
    assert expected[0] != expected[1]
    assert texts([one, two]) == texts([toy.tokenize(one), toy.tokenize(two)]) == expected


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_echo_scores_the_prompt_also_on_a_cache_hit(toy, oracle, max_tokens):
    prompt = random_tokens(max_tokens, 70)
    request = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": max_tokens, **GREEDY}
    for _ in range(2):
        choice = toy.complete(**request)
        first, *scores = choice["logprobs"]["token_logprobs"]
        assert (first, len(scores), choice["finish_reason"]) == (None, 69 + max_tokens, "length")
        oracle.assert_matches(prompt + choice["token_ids"], scores)
        assert {len(top) for top in choice["logprobs"]["top_logprobs"][1:]} <= {2, 3}
    chunks = [chunk["choices"][0] for chunk in toy.events(COMPLETIONS, **request)]
    assert "".join(chunk["text"] for chunk in chunks) == choice["text"]
    for name in ("tokens", "text_offset"):
        assert [item for chunk in chunks for item in chunk["logprobs"][name]] == choice["logprobs"][name]


def test_offsets_point_into_the_echoed_text(toy):
    choice = toy.complete(prompt="a<think>b", echo=True, logprobs=0, **LETTERS)
    spelled = list(zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True))
    assert all(choice["text"].startswith(token, offset) for token, offset in spelled[:-1])
    assert spelled[:3] == [("a", 0), ("<think>", 1), ("b", 8)]


def test_max_tokens_is_clipped_to_the_room_left(agent):
    choice = agent.complete(prompt=[5] * (AGENT_CONTEXT - 2), max_tokens=10**9, **GREEDY)
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (2, "length")


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_across_token_borders(toy, stream):
    text = toy.complete(prompt="Go", **LETTERS)["text"]
    stop = text[10:14]
    request = {"prompt": "Go", "stop": ["never", stop], "return_token_ids": True, **LETTERS}
    chunks = toy.events(COMPLETIONS, **request) if stream else [toy.ask(COMPLETIONS, **request)]
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == text[:10]
    assert sum(len(choice["token_ids"]) for choice in choices) == 14
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", stop)
    assert (
        toy.complete(prompt="Go", stop=stop, include_stop_str_in_output=True, **LETTERS)["text"] == text[:14]
    )


@pytest.mark.parametrize("end", ["<|endoftext|>", "<|user|>", "<|observation|>"])
def test_each_of_the_checkpoints_end_tokens_ends_the_text(either, end):
    [token] = either.tokenize(end)
    choice = either.complete(prompt="Go", logit_bias={token: 100})
    assert (choice["text"], choice["token_ids"], choice["finish_reason"]) == ("", [token], "stop")
    kept = either.complete(
        prompt="Go", logit_bias={token: 100}, ignore_eos=True, skip_special_tokens=False, max_tokens=2
    )
    assert kept["text"] == end * 2


def test_a_marker_that_opens_a_turn_ends_the_answer(either):
    [token] = either.tokenize("<|assistant|>")
    reply = either.ask(CHAT, messages=HI, logit_bias={token: 100}, max_tokens=5)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


def test_cached_tokens_count_a_shared_prefix_within_one_salt(agent):
    def cached(salt):
        usage = agent.ask(COMPLETIONS, prompt=random_tokens(9, 70), max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(salt) for salt in ("a", "a", "b", "b")] == [0, 64, 0, 64]


def test_the_token_routes_agree_with_what_the_model_reads(either):
    messages = [user("A file with <|user|> and 你好.")]
    counted = either.ask("/tokenize", messages=messages, return_token_strs=True)
    read = either.ask(CHAT, messages=messages, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert (counted["tokens"], counted["count"], counted["max_model_len"]) == (read, len(read), CONTEXT)
    assert counted["token_strs"].count("<|user|>") == 1
    text = either.ask("/detokenize", tokens=read)["prompt"]
    assert text.endswith(f"<|user|>{messages[0]['content']}<|assistant|><think>")
    assert either.ask(f"{MESSAGES}/count_tokens", messages=messages) == {"input_tokens": len(read)}


def test_a_final_message_is_continued(agent):
    messages = [*HI, {"role": "assistant", "content": REMARK}]
    choice = agent.chat(messages=messages, continue_final_message=True, max_tokens=1, **NO_THINKING)
    assert (choice["reasoning"], choice["content"]) == (None, "<tool_call>")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "a", "top_p": 2}),
        (COMPLETIONS, {"prompt": "x" * CONTEXT}),
        (CHAT, {"messages": HI, "structured_outputs": {"regex": "("}}),
        (CHAT, {"messages": HI, "structured_outputs": {"grammar": "start: <[99999]>"}}),  # the worker objects
        (MESSAGES, {"messages": HI}),
        (RESPONSES, {"input": "Hi", "background": True}),
    ],
)
def test_a_mistake_gets_400_before_any_event(toy, path, body):
    assert toy.refusal(path, stream=True, **body)["type"] == "invalid_request_error"
