"""The demo model, whose template knows neither reasoning nor tools, as a user would try it."""

import json

import jsonschema
import pytest

from tests.api.client import MESSAGES, Client
from tests.gateway.toy import assistant, function, user
from tests.support.server import running_server

pytestmark = pytest.mark.slow

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = function({"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY})
SHORT = {"temperature": 0, "max_tokens": 60}


@pytest.fixture(scope="module")
def demo():
    with running_server(None) as server, Client(server, None) as client:
        yield client


def test_the_banners_question_gets_an_answer_about_light(demo):
    for seed in range(3):
        answer = demo.chat(messages=[user("Why is the sky blue?")], max_tokens=100, seed=seed)["content"]
        assert answer.startswith("The sky") and "scatter" in answer


def test_a_schema_gets_a_sensible_answer(demo):
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    message = demo.chat(messages=[user("What is the capital of France?")], response_format=shape, **SHORT)
    assert (json.loads(message["content"]), message["reasoning"]) == ({"city": "Paris"}, None)


def test_a_required_call_is_made_once_and_its_result_reaches_the_model(demo):
    question = user("What is the weather in Paris?")
    message = demo.chat(messages=[question], tools=[WEATHER], tool_choice="required", stream=True, **SHORT)
    [call] = message["tool_calls"]
    jsonschema.validate(call["arguments"], CITY)
    assert (call["arguments"]["city"], message["finish_reason"]) == ("Paris", "tool_calls")

    result = {"role": "tool", "content": "Sunny, 23 degrees"}
    history = [question, assistant(None, tool_calls=[function(call)]), result]
    assert "23" in demo.chat(messages=history, tools=[WEATHER], tool_choice="none", **SHORT)["content"]


def test_a_prefill_is_continued(demo):
    messages = [user("What is the capital of France?"), assistant("The capital of France is")]
    assert demo.ask(MESSAGES, messages=messages, **SHORT)["content"][0]["text"].startswith(" Paris")
