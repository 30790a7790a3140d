"""Messages and Responses render the same prompt as the chat request that means the same."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fourstroke.gateway.api.messages.body import MessagesBody
from fourstroke.gateway.api.tools import InputReader
from fourstroke.gateway.protocol.errors import ApiError
from tests.gateway.toy import READ_FILE, assistant, call, from_messages, from_responses, function, text, user

CHAT = [
    {"role": "system", "content": "Be brief."},
    user("Read a and b."),
    assistant(
        "Reading.",
        reasoning="Both at once.",
        tool_calls=[call("files__read", {"path": path}, path) for path in "ab"],
    ),
    {"role": "tool", "content": "text of a"},
    {"role": "tool", "content": "text of b"},
    user("Thanks."),
    {"role": "system", "content": "Late reminder."},
]


def test_messages_mean_what_chat_means(front):
    uses = [{"type": "tool_use", "id": p, "name": "files__read", "input": {"path": p}} for p in "ab"]
    results = [{"type": "tool_result", "tool_use_id": p, "content": [text(f"text of {p}")]} for p in "ba"]
    thinking = {"type": "thinking", "thinking": "Both at once.", "signature": "any"}
    rendered = from_messages(
        front,
        system=[text("x-anthropic-billing-header: cch=1f;"), text("Be brief.") | {"cache_control": {}}],
        messages=[
            user("Read a and b."),
            assistant([thinking, {"type": "redacted_thinking", "data": "x"}, text("Reading."), *uses]),
            user([*results, text("Thanks.")]),
            {"role": "system", "content": "Late reminder."},
        ],
        tools=[
            {"name": "files__read", "description": "Read a file.", "input_schema": READ_FILE["parameters"]},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        thinking={"type": "adaptive"},
        output_config={"effort": "low"},
    )
    assert rendered == front.text(front.chat(CHAT, tools=[function(READ_FILE)], reasoning_effort="high"))


def test_responses_mean_what_chat_means(front):
    calls = [
        {"type": "function_call", "call_id": p, "namespace": "files", "name": "read", "arguments": arguments}
        for p, arguments in (("a", '{"path": "a"}'), ("b", '{"path":"b"}'))
    ]
    rendered = from_responses(
        front,
        instructions="Be brief.",
        input=[
            user([{"type": "input_text", "text": "Read a and b."}]),
            {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "Both at once."}],
            },
            {"type": "web_search_call", "action": {}},
            {"type": "message", **assistant([{"type": "output_text", "text": "Reading."}])},
            *calls,
            *({"type": "function_call_output", "call_id": p, "output": f"text of {p}"} for p in "ba"),
            user("Thanks."),
            {"role": "developer", "content": "Late reminder."},
        ],
        tools=[
            {
                "type": "namespace",
                "name": "files",
                "tools": [READ_FILE | {"type": "function", "name": "read"}],
            },
            {"type": "web_search"},
        ],
        reasoning={"effort": "medium", "summary": "auto"},
    )
    assert rendered == front.text(front.chat(CHAT, tools=[function(READ_FILE)], reasoning_effort="high"))


def test_attachments_become_notices(front):
    image, document = ({"type": kind, "source": {"data": "AAAA"}} for kind in ("image", "document"))
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    parts = [{"type": "input_image", "image_url": "AAAA"}, {"type": "input_file", "file_data": "AAAA"}]
    for rendered in (
        from_messages(front, messages=[user([result, document])]),
        from_responses(front, input=[user(parts)]),
    ):
        assert rendered.count("cannot see it") == 2
        assert "AAAA" not in rendered


def test_a_last_assistant_message_is_a_prefill(front):
    assert from_messages(front, messages=[user("Hi"), assistant("The answer is")]).endswith("The answer is")
    assert from_messages(front, messages=[user("Hi"), assistant("")]).endswith("Hi<|assistant|><think>")


def test_tools_that_a_conversation_adds_or_removes_are_shown_accordingly(front):
    def change(kind, **tool):
        return {"type": f"tool_{kind}", "tool": tool}

    changes = [
        change("addition", type="tool_reference", name="late"),
        change("addition", type="tool_definition", definition={"name": "inline"}),
        change("removal", type="tool_reference", name="old"),
    ]
    rendered = from_messages(
        front,
        messages=[user("Hi"), {"role": "system", "content": changes}],
        tools=[{"name": "old"}, {"name": "late", "defer_loading": True}],
    )
    expected = [function({"name": "late"}), function({"name": "inline"})]
    assert rendered == front.text(front.chat([user("Hi")], tools=expected))


@pytest.mark.parametrize(
    ("keep", "variables"),
    [
        ("all", {"clear_thinking": False}),
        ({"type": "all"}, {"clear_thinking": False}),
        ({"type": "thinking_turns", "value": 1}, {}),
    ],
)
def test_a_wish_to_keep_all_thinking_reaches_the_template(front, keep, variables):
    edits = {"edits": [{"type": "clear_thinking_20251015", "keep": keep}]}
    body = front.parse(MessagesBody, {"max_tokens": 1, "messages": [user("Hi")], "context_management": edits})
    assert body.conversation().template_variables == variables


def test_a_custom_tool_shows_its_grammar_and_takes_raw_text(front):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    rendered = from_responses(
        front,
        input=[
            {"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": '*** "x"\n'},
            {"type": "custom_tool_call_output", "call_id": "a", "output": "Applied."},
        ],
        tools=[{"type": "custom", "name": "apply_patch", "format": grammar}],
    )
    assert "start: PATCH" in rendered
    assert '<arg_key>input</arg_key><arg_value>*** "x"\n</arg_value>' in rendered


def test_tools_whose_flat_names_collide_are_refused(front):
    inner = {"type": "namespace", "name": "a", "tools": [{"type": "function", "name": "b"}]}
    with pytest.raises(ApiError, match="a__b"):
        from_responses(front, input="Hi", tools=[inner, {"type": "function", "name": "a__b"}])


@given(st.text(), st.booleans(), st.integers(1, 9))
def test_a_custom_input_streams_whole_however_it_is_split(content, ascii_only, step):
    arguments = json.dumps({"input": content}, ensure_ascii=ascii_only)
    reader = InputReader()
    streamed = "".join(reader.feed(arguments[at : at + step]) for at in range(0, len(arguments), step))
    assert (streamed, reader.rest(arguments)) == (content, "")
