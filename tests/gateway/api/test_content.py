"""Whatever a model could read reaches it, in every format. The rest becomes a notice."""

import base64

import pytest

from fourstroke.gateway.api.sealing import seal
from fourstroke.gateway.protocol.errors import ApiError
from tests.gateway.toy import assistant, call, from_chat, from_messages, from_responses, text, user


def encoded(data):
    return base64.b64encode(data).decode()


def by_chat(front, parts):
    result = {"role": "tool", "tool_call_id": "call_1", "content": parts}
    return from_chat(front, messages=[user(parts), assistant(None, tool_calls=[call("run", "")]), result])


def by_messages(front, parts):
    use = {"type": "tool_use", "id": "a", "name": "run"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": parts}
    return from_messages(front, messages=[user(parts), assistant([use]), user([result])])


def by_responses(front, parts):
    use = {"type": "function_call", "call_id": "a", "name": "run"}
    result = {"type": "function_call_output", "call_id": "a", "output": parts}
    return from_responses(front, input=[user(parts), use, result])


every_format = pytest.mark.parametrize("render", [by_chat, by_messages, by_responses])
NOTE = encoded("Grüße".encode())
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@every_format
@pytest.mark.parametrize(
    ("parts", "shown"),
    [
        ([text("12"), text(""), text("34")], "12\n34"),
        (
            [{"type": "document", "title": "T", "context": "C", "source": {"type": "text", "data": "Grüße"}}],
            "<document>\nTitle: T\nContext: C\nGrüße\n</document>",
        ),
        (
            [{"type": "document", "source": {"type": "content", "content": [text("1"), text("2")]}}],
            "\n1\n2\n",
        ),
        ([{"type": "document", "source": {"type": "base64", "data": NOTE}}], "\nGrüße\n"),
        ([{"type": "search_result", "source": "S", "title": "T", "content": [text("1")]}], "Source: S\n1\n"),
        ([{"type": "input_file", "filename": "a.md", "file_data": NOTE}], "Title: a.md\nGrüße"),
        ([{"type": "file", "file": {"file_data": f"data:text/csv;base64,{NOTE}"}}], "\nGrüße\n"),
        (
            [{"type": "browser_state", "tabs": [{"title": "T"}]}],
            '[browser_state: {"tabs": [{"title": "T"}]}]',
        ),
        ([IMAGE], "[Image omitted"),
        ([{"type": "input_audio", "input_audio": {"data": "AAAA"}}], "[Audio omitted"),
        ([{"type": "input_file", "file_data": encoded(b"%PDF-1.4 plain")}], "[File omitted"),
        ([{"type": "file", "file": {"file_data": encoded(b"\x89PNG")}}], "[File omitted"),
        ([{"type": "file", "file": {"file_id": "file-1"}}], "[File omitted"),
        ([{"type": "document", "source": {"type": "url", "url": "a.pdf"}}], "[Document omitted"),
    ],
)
def test_a_part_reads_the_same_from_a_user_and_from_a_tool(front, render, parts, shown):
    rendered = render(front, parts)
    assert rendered.count(shown) == 2
    assert "AAAA" not in rendered


def test_chat_refuses_an_attachment_only_where_its_sender_can_still_take_it_back(front):
    with pytest.raises(ApiError, match=r"messages\[2\].content has a part of type 'image_url'"):
        from_chat(front, messages=[user("Hi"), assistant("Hello"), user([IMAGE])])
    screenshot = [user("Look."), {"role": "tool", "content": "Attached."}, *[user([IMAGE])] * 2]
    assert "[Image omitted" in from_chat(front, messages=screenshot)


def test_reasoning_comes_back_in_any_of_its_forms(front):
    def turns(*parts, **fields):
        return [user("Hi"), assistant([*parts, text("Hello")], **fields), user("Again")]

    def items(**fields):
        return [user("Hi"), {"type": "reasoning", **fields}, assistant("Hello"), user("Again")]

    thinking, omitted = (
        {"type": "thinking", "thinking": "Hm."},
        {"type": "thinking", "signature": seal("Hm.")},
    )
    renderings = {
        from_chat(front, messages=turns(reasoning="Hm.")),
        from_chat(front, messages=turns(thinking)),
        from_chat(front, messages=turns(thinking, reasoning_content="Hm.")),
        from_chat(front, messages=turns({"type": "thinking", "thinking": [text("Hm.")]})),
        from_messages(front, messages=turns(omitted)),
        from_responses(front, input=items(encrypted_content=seal("Hm."), summary=[text("Less.")])),
        from_responses(front, input=items(encrypted_content="another server's", summary=[text("Hm.")])),
    }
    assert len(renderings) == 1
    assert "<think>Hm.</think>Hello<|user|>" in renderings.pop()


def test_the_work_of_a_providers_tools_reads_as_calls_and_results(front):
    found = {"type": "web_search_result", "title": "Tides", "encrypted_content": "AAAA"}
    blocks = [
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "sea"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        text("Twice a day."),
    ]
    rendered = from_messages(front, messages=[user("Hi"), assistant(blocks), user("Thanks.")])
    assert rendered.endswith(
        "<arg_value>sea</arg_value></tool_call><|observation|>"
        '<tool_response>[{"type": "web_search_result", "title": "Tides"}]</tool_response>'
        "<|assistant|><think></think>Twice a day.<|user|>Thanks.<|assistant|><think>"
    )

    items = [
        {"type": "mcp_call", "id": "m", "name": "tides", "arguments": '{"port": "Hull"}', "output": "High"},
        {"type": "file_search_call", "id": "f", "queries": ["moon"], "results": [{"text": "It pulls."}]},
        {"type": "image_generation_call", "id": "i", "result": "AAAA"},
        {"type": "compaction", "encrypted_content": "AAAA"},
    ]
    rendered = from_responses(front, input=items)
    for shown in (
        "<tool_call>tides<arg_key>port",
        "High",
        "moon",
        "It pulls.",
        "[Image om",
        "[Compaction om",
    ):
        assert shown in rendered
    assert "AAAA" not in rendered


def test_an_agents_message_names_its_sender(front):
    parts = [{"type": "encrypted_content", "encrypted_content": each} for each in ("Count.", "gAAAAAB-x==")]
    item = {"type": "agent_message", "author": "/lead", "recipient": "/lead/a", "content": parts}
    rendered = from_responses(front, input=[item])
    assert "<|user|>[From the agent /lead to /lead/a]" in rendered
    assert ("Count." in rendered, "gAAAAA" in rendered) == (True, False)


def test_a_failed_result_says_so(front):
    result = {"type": "tool_result", "content": "42", "is_error": True}
    assert "<tool_response>[The tool reported an error.]" in from_messages(front, messages=[user([result])])
