"""Agent frameworks at their defaults, through two tool turns and an answer.

The model would call for ever, so its third turn has tool_choice none.
"""

import json
import shutil
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest

from fourstroke.cli.serve.conda import install_once
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import cache_folder
from tests.api.client import HI
from tests.api.models import AGENT_CONTEXT, KEY, REMARK, THOUGHT, TOOL, VALUE
from tests.gateway.toy import assistant, call
from tests.support.npm import npm_folder

pytestmark = pytest.mark.slow

MISSING = "It is installed by `make test-all`."
CALLS = [[{KEY: VALUE}], [{KEY: VALUE}], []]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def files__read(path: str) -> str:
    """Read a file."""
    return "Buy milk."


def assert_turns_are_whole(agent, prompt_sizes, reasoning=THOUGHT):
    turn = [
        assistant(REMARK, reasoning=reasoning, tool_calls=[call(TOOL, {KEY: VALUE})]),
        {"role": "tool", "content": "Buy milk."},
    ]
    before, after = (agent.ask("/tokenize", messages=messages)["count"] for messages in (HI, HI + turn))
    assert [later - earlier for earlier, later in pairwise(prompt_sizes)] == [after - before] * 2


def test_vercel_ai_sdk(agent):
    folder = npm_folder("ai@7.1.5", "@ai-sdk/openai@4.0.133", "zod@4")
    try:
        node = install_once("nodejs>=22", cache_folder() / "test-tools/nodejs") / "bin/node"
    except StartupError as error:
        pytest.skip(str(error))
    script = shutil.copy(Path(__file__).with_name("ai_sdk_agent.mjs"), folder)
    run = subprocess.run([node, script, f"{agent.url}/v1", TOOL], capture_output=True, text=True, check=False)
    assert (run.returncode, run.stderr) == (0, "")
    for steps in json.loads(run.stdout).values():
        assert [(step["reasoning"], step["text"]) for step in steps] == [(THOUGHT, REMARK)] * 3
        assert [step["calls"] for step in steps] == CALLS
        assert_turns_are_whole(agent, [step["tokens"] for step in steps])


@both_ways
@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_pydantic_ai(agent, route, stream):
    pydantic_ai = pytest.importorskip("pydantic_ai", reason=MISSING)
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if route == "messages":
        model = AnthropicModel("served", provider=AnthropicProvider(base_url=agent.url, api_key="none"))
    else:
        kind = OpenAIChatModel if route == "chat" else OpenAIResponsesModel
        model = kind("served", provider=OpenAIProvider(f"{agent.url}/v1", "none"))

    async def follow(_, events):
        async for _ in events:
            pass

    result = pydantic_ai.Agent(model, tools=[files__read]).run_sync(
        "Hi",
        model_settings=lambda run: {"tool_choice": "none"} if run.run_step > 2 else {},
        event_stream_handler=follow if stream else None,
    )
    answers = [message for message in result.all_messages() if message.kind == "response"]
    assert result.output == REMARK
    assert [[each.args_as_dict() for each in answer.tool_calls] for answer in answers] == CALLS
    assert_turns_are_whole(agent, [answer.usage.input_tokens for answer in answers])


def langchain_model(agent, route, **options):
    pytest.importorskip("langchain", reason=MISSING)
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    options |= {"model": "served", "api_key": "none", "max_retries": 0, "stream_usage": True}
    if route == "messages":
        return ChatAnthropic(base_url=agent.url, **options)
    return ChatOpenAI(base_url=f"{agent.url}/v1", use_responses_api=route == "responses", **options)


@both_ways
@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_langchain(agent, route, stream):
    model = langchain_model(agent, route, **({"streaming": True} if stream else {}))
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call

    @wrap_model_call
    def answer_at_last(request, handle):
        none = {"type": "none"} if route == "messages" else "none"
        return handle(request.override(tool_choice=none) if len(request.messages) > 4 else request)

    result = create_agent(model, [files__read], middleware=[answer_at_last]).invoke({"messages": HI})
    answers = [message for message in result["messages"] if message.type == "ai"]
    assert [answer.text for answer in answers] == [REMARK] * 3
    assert [[each["args"] for each in answer.tool_calls] for answer in answers] == CALLS
    sizes = [answer.usage_metadata["input_tokens"] for answer in answers]
    assert_turns_are_whole(agent, sizes, None if route == "chat" else THOUGHT)  # ChatOpenAI drops it on chat


@pytest.mark.parametrize("route", ["chat", "responses", "messages"])
def test_langchain_recognises_an_overflow(agent, route):
    model = langchain_model(agent, route)
    from langchain_core.exceptions import ContextOverflowError

    with pytest.raises(ContextOverflowError):
        model.invoke("x" * AGENT_CONTEXT)
