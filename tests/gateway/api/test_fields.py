"""A field that would change the answer is honoured, or refused by name."""

from typing import get_type_hints

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.input_token_count_params import InputTokenCountParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from fourstroke.gateway.api.chat.body import ChatBody
from fourstroke.gateway.api.completions import CompletionBody
from fourstroke.gateway.api.messages.body import MessagesBody
from fourstroke.gateway.api.responses.body import InputTokensBody, ResponsesBody
from fourstroke.gateway.api.responses.input import ResponsesInput
from fourstroke.gateway.protocol.errors import ApiError
from tests.gateway.toy import assistant, from_chat, from_messages, from_responses, text, user

HI = [user("Hi")]
# They concern billing, routing, caching, the wire, or tools that only a provider runs.
OPENAI = {"user", "safety_identifier", "service_tier", "metadata", "store", "stream_options", "prediction"}
OPENAI |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "storage_routing"}
OPENAI |= {"access_programs", "background_options", "image", "max_tool_calls"}
ANTHROPIC = {"metadata", "service_tier", "speed", "betas", "cache_control", "container", "diagnostics"}
ANTHROPIC |= {"billing_policy", "inference_geo", "fallbacks", "fallback_credit_token"}
ANTHROPIC |= {"server_timeout_minutes", "user_profile_id", "workspace_id"}


@pytest.mark.parametrize(
    ("params", "shape", "harmless"),
    [
        (ChatParams, ChatBody, OPENAI),
        (CompletionCreateParamsBase, CompletionBody, OPENAI),
        (ResponseCreateParamsBase, ResponsesBody, OPENAI),
        (InputTokenCountParams, InputTokensBody, {"tool_choice", "parallel_tool_calls"}),
        (MessageCreateParamsBase, MessagesBody, ANTHROPIC),
    ],
)
def test_each_field_of_the_sdks_is_accounted_for(params, shape, harmless):
    taken = {field.alias or name for name, field in shape.model_fields.items()}
    assert set(get_type_hints(params)) - taken - set(shape.unsupported) - harmless == set()


@pytest.mark.parametrize(
    ("shape", "fields", "param"),
    [
        (ChatBody, {"modalities": ["text", "audio"]}, "modalities[1]"),
        (ChatBody, {"vllm_xargs": {"a": 1}}, "vllm_xargs"),
        (ChatBody, {"temperature": "warm"}, "temperature"),
        (ChatBody, {"temperature": "1e999"}, "temperature"),
        (ChatBody, {"top_k": "2.5"}, "top_k"),
        (ChatBody, {"n": True}, "n"),
        (MessagesBody, {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
        (
            MessagesBody,
            {"context_management": {"edits": [{"type": "compact_1"}]}},
            "context_management.edits",
        ),
        (ResponsesBody, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (ResponsesBody, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
    ],
)
def test_a_refusal_names_the_field(front, shape, fields, param):
    with pytest.raises(ApiError) as refusal:
        front.parse(shape, {"messages": HI, "max_tokens": 1, **fields})
    assert refusal.value.param.startswith(param)


def test_numbers_may_be_strings_or_whole_floats_but_a_prompt_stays_text(front):
    numbers = {"temperature": 0.7, "top_p": 0.5, "top_k": 20, "max_tokens": 9, "seed": 2**63 + 1}
    spelled = {name: str(value) for name, value in numbers.items()} | {"logit_bias": {"1": "-5"}}
    expected = front.parse(ChatBody, {"messages": HI, **numbers, "logit_bias": {"1": -5}})
    for top_k in ("20", "20.0", 20.0):
        assert front.parse(ChatBody, {"messages": HI, **spelled, "top_k": top_k}) == expected
    assert front.parse(CompletionBody, {"prompt": ["12", "34"]}).prompts == ["12", "34"]


def test_settings_in_the_history_hold(front):
    high = from_chat(front, messages=HI, reasoning_effort="high")
    assert high != from_chat(front, messages=HI)
    setting = {"role": "system", "output_config": {"effort": "high"}}
    assert from_messages(front, messages=[setting, *HI]) == high
    update = {"type": "configuration_update", "reasoning": {"effort": "high"}}
    assert from_responses(front, input=[update, *HI], reasoning={"effort": "max"}) == high


def test_a_passing_system_message_is_shown_until_the_next_user_message(front):
    turns = [*HI, {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}]
    assert "Hurry." in from_messages(front, messages=turns)
    assert "Hurry." not in from_messages(front, messages=[*turns, assistant("Yes."), *HI])


def test_as_much_earlier_reasoning_is_kept_as_is_asked_for(front):
    turns = [
        message
        for n in range(3)
        for message in (*HI, assistant([{"type": "thinking", "thinking": f"Thought {n}"}, text("Yes.")]))
    ]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 2}}
    rendered = from_messages(front, messages=[*turns, *HI], context_management={"edits": [edit]})
    assert [f"Thought {n}" in rendered for n in range(3)] == [False, True, True]

    body = front.parse(ResponsesBody, {"input": HI, "reasoning": {"context": "all_turns"}})
    assert ResponsesInput(body, None, {}).conversation().template_variables == {"clear_thinking": False}


def test_documents_and_verbosity_reach_the_prompt(front):
    documents = [{"title": "T", "text": "1"}]
    assert front.chat(HI, documents=documents).source.template_variables["documents"] == documents
    brief = from_chat(front, messages=HI, verbosity="low")
    assert (
        from_responses(front, input=HI, text={"verbosity": "low"}) == brief != from_chat(front, messages=HI)
    )
