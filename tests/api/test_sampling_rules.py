"""Thinking budgets, token filters, named scores and loop detection, through HTTP."""

import os
import signal

import pytest

from tests.api import models
from tests.api.client import CHAT, COMPLETIONS, HI, MESSAGES, RESPONSES
from tests.api.conftest import serving
from tests.support.oracle import TOLERANCE
from tests.support.server import eventually
from tests.support.streams import Stream, results

LOOPS = {"repetition_detection": {"max_pattern_size": 3, "min_count": 4}}


def letters_only(client):
    """The model can then neither close its reasoning nor end its answer."""
    return {"allowed_token_ids": client.tokenize("abcdef"), "seed": 0, "temperature": 1}


@pytest.mark.parametrize("budget", [0, 5])
def test_each_route_closes_the_reasoning_at_the_budget(toy, budget):
    rules, thinking = letters_only(toy), {"type": "enabled", "budget_tokens": budget}
    expected = [budget] * bool(budget) + [11 - budget]

    reply = toy.ask(CHAT, messages=HI, max_tokens=12, n=2, thinking_token_budget=budget, **rules)
    for choice in reply["choices"]:
        assert [len(choice["message"][part] or "") for part in ("reasoning", "content")] == [
            budget,
            11 - budget,
        ]
    streamed = toy.chat(stream=True, max_tokens=12, thinking=thinking, **rules)
    assert streamed["content"] == reply["choices"][0]["message"]["content"]
    blocks = toy.ask(MESSAGES, messages=HI, max_tokens=12, thinking=thinking, **rules)["content"]
    assert [len(block[block["type"]]) for block in blocks] == expected
    items = toy.ask(RESPONSES, input="Hi", max_output_tokens=12, thinking_token_budget=budget, **rules)[
        "output"
    ]
    assert [len(item["content"][0]["text"]) for item in items] == expected
    text = toy.complete(prompt="Hi<think>", max_tokens=12, thinking_token_budget=budget, **rules)["text"]
    assert text.index("</think>") == budget


@pytest.mark.parametrize("seed", range(3))
def test_a_forced_call_follows_the_budget(mostly_toy, seed):
    schema = {"type": "object", "properties": {"unit": {"enum": ["mailer"]}}, "required": ["unit"]}
    tools = [{"type": "function", "function": {"name": "restart", "parameters": schema}}]
    call = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    answer = mostly_toy.chat(**call, thinking_token_budget=5, max_tokens=150, seed=seed)
    assert answer["tool_calls"] == [{"name": "restart", "arguments": {"unit": "mailer"}}]


def test_bad_words_never_appear(toy):
    request = {"prompt": "Hi", "max_tokens": 60} | letters_only(toy)
    free = toy.complete(**request)["text"]
    words = [free[:2], free[9:12]]
    text = toy.complete(**request, bad_words=words)["text"]
    assert len(text) == 60 and set(text) <= set("abcdef") and not any(word in text for word in words)


def test_a_dead_end_is_the_clients_mistake(toy):
    request = {"prompt": "Hi", "allowed_token_ids": toy.tokenize("a"), "bad_words": ["aaa"]}
    error = toy.refusal(COMPLETIONS, **request)
    assert error["message"] == "No token is left to sample under allowed_token_ids and bad_words."
    assert toy.complete(**request, max_tokens=2)["text"] == "aa"


def test_named_tokens_take_the_place_of_the_likeliest(toy, oracle):
    named = [*range(100, 130)]  # more than --max-logprobs
    request = {"max_tokens": 1, "logprob_token_ids": named, "return_tokens_as_token_ids": True}
    reply = toy.ask(
        CHAT, messages=HI, logprobs=True, top_logprobs=2, return_token_ids=True, seed=0, **request
    )
    prompt, [choice] = reply["prompt_token_ids"], reply["choices"]
    row = oracle.logprobs([*prompt, 0])[len(prompt) - 1]
    expected = {f"token_id:{token}": float(row[token]) for token in [*choice["token_ids"], *named]}
    found = {each["token"]: each["logprob"] for each in choice["logprobs"]["content"][0]["top_logprobs"]}
    assert found == pytest.approx(expected, abs=TOLERANCE)
    [found] = toy.complete(prompt=prompt, logprobs=0, seed=0, **request)["logprobs"]["top_logprobs"]
    assert found == pytest.approx(expected, abs=TOLERANCE)


def test_a_loop_ends_the_output(toy):
    request = {"allowed_token_ids": toy.tokenize("ab"), "bad_words": ["aa", "bb"], "max_tokens": 99} | LOOPS
    choice = toy.complete(prompt="Hi", **request)
    assert choice["text"] in ("ab" * 4, "ba" * 4)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("repetition", "repetition_detected")
    *_, last, usage = toy.events(
        CHAT, messages=HI, min_tokens=11, stream_options={"include_usage": True}, **request
    )
    assert (last["choices"][0]["finish_reason"], usage["usage"]["completion_tokens"]) == ("repetition", 11)
    assert 'finished_reason="repetition",model_name="served"} 2.0' in toy.get("/metrics").text


@pytest.mark.slow
def test_the_rules_outlive_a_worker_and_a_detok(tmp_path):
    flags = ("--logprobs-mode", "processed_logprobs", "--attention-backend", "cpu")
    with serving(models.write_random(tmp_path), *flags) as client:
        rules = letters_only(client) | {"messages": HI, "max_tokens": 750, "bad_words": ["ab", "cde"]}
        loop = {"repetition_detection": {"max_pattern_size": 1, "min_count": 700}}
        bodies = [rules | {"thinking_token_budget": budget} for budget in (2, 700)]
        bodies.append(rules | loop | {"allowed_token_ids": client.tokenize("a")})
        expected = results([Stream(client.url, body) for body in bodies])
        assert [len(each[0, "reasoning"]) for each in expected] == [2, 700, 700]

        pids, streams = client.server.pids(), [Stream(client.url, body) for body in bodies]
        eventually(lambda: all(len(stream.arrivals) > 5 for stream in streams))
        for name in ("worker", "detok"):
            os.kill(pids[name], signal.SIGKILL)
        assert all(stream.is_alive() for stream in streams) and results(streams) == expected

        scores = client.complete(prompt="Hi", max_tokens=3, logprobs=0, top_k=1)["logprobs"]
        assert scores["token_logprobs"] == [0, 0, 0]
