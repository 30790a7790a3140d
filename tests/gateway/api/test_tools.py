"""Tools that the client runs reach the model. Hosted ones are never left for it to imitate."""

import pytest

from fourstroke.gateway.protocol.errors import ApiError
from tests.gateway.toy import assistant, from_chat, from_messages, from_responses, user

HI = [user("Hi")]


def messages(front, tools, **fields):
    return from_messages(front, messages=HI, tools=tools, **fields)


def responses(front, tools, **fields):
    return from_responses(front, input=HI, tools=tools, **fields)


@pytest.mark.parametrize(
    ("render", "tool", "shown"),
    [
        (messages, {"type": "bash_20250124", "name": "bash"}, ['"name": "bash"', '"restart"']),
        (messages, {"type": "text_editor_20250124"}, ['"name": "str_replace_editor"', "undo_edit"]),
        (messages, {"type": "text_editor_20250728"}, ["str_replace_based_edit_tool", '"insert_text"']),
        (messages, {"type": "memory_20250818", "name": "memory"}, ['"rename"', '"new_path"']),
        (messages, {"name": "f", "input_examples": [{"n": 1}]}, ['Example input: {\\"n\\": 1}']),
        (responses, {"type": "local_shell"}, ['"name": "local_shell"', '"working_directory"']),
        (responses, {"type": "apply_patch"}, ['"name": "apply_patch"', '"update_file"']),
        (
            responses,
            {"type": "shell", "environment": {"type": "local", "skills": [{"name": "csv", "path": "/csv"}]}},
            ['"commands"', "The skill csv is in /csv"],
        ),
    ],
)
def test_a_tool_that_the_client_runs_is_shown_with_its_schema(front, render, tool, shown):
    rendered = render(front, [tool])
    assert [each for each in shown if each not in rendered] == []


@pytest.mark.parametrize(
    ("render", "hosted", "forced"),
    [
        (messages, {"type": "web_search_20250305", "name": "w"}, {"type": "tool", "name": "w"}),
        (messages, {"type": "code_execution_20250825", "name": "c"}, {"type": "tool", "name": "c"}),
        (messages, {"type": "mcp_toolset"}, None),
        (responses, {"type": "web_search"}, {"type": "web_search_preview"}),
        (responses, {"type": "mcp"}, {"type": "allowed_tools", "tools": [{"type": "mcp"}]}),
        (responses, {"type": "tool_search"}, None),
        (responses, {"type": "shell", "environment": {"type": "container_auto"}}, None),
    ],
)
def test_a_hosted_tool_is_ignored_beside_others_and_refused_alone_or_forced(front, render, hosted, forced):
    own = {"name": "own"}
    assert render(front, [hosted, own]) == render(front, [own])
    with pytest.raises(ApiError, match=f"'{hosted['type']}' is one that a provider runs"):
        render(front, [hosted])
    if forced:
        with pytest.raises(ApiError, match="a provider runs") as refusal:
            render(front, [hosted, own], tool_choice=forced)
        assert refusal.value.param == "tool_choice"


@pytest.mark.parametrize("render", [messages, responses])
@pytest.mark.parametrize("kind", ["funtion", "web_serach", "bash", "computer", "computer_20251124"])
def test_an_unknown_type_is_refused_by_name(front, render, kind):
    with pytest.raises(ApiError, match=f"tools of type '{kind}'"):
        render(front, [{"name": "own"}, {"type": kind, "name": "other"}])


def test_builtin_calls_and_results_read_as_a_functions(front):
    outputs = [
        {"stdout": "a.txt", "stderr": "slow", "outcome": {"type": "exit", "exit_code": 2}},
        {"stdout": "", "stderr": "", "outcome": {"type": "timeout"}},
    ]
    items = [
        {"type": "shell_call", "call_id": "s", "action": {"commands": ["ls"], "timeout_ms": None}},
        {
            "type": "local_shell_call",
            "call_id": "l",
            "action": {"type": "exec", "env": {}, "command": ["pwd"]},
        },
        {"type": "apply_patch_call", "call_id": "p", "operation": {"type": "delete_file", "path": "a"}},
        {"type": "apply_patch_call_output", "call_id": "p", "status": "failed", "output": "Locked."},
        {"type": "local_shell_call_output", "id": "l", "output": "/home"},
        {"type": "shell_call_output", "call_id": "s", "output": outputs},
    ]
    calls = {
        "shell": {"commands": ["ls"]},
        "local_shell": {"command": ["pwd"]},
        "apply_patch": {"type": "delete_file", "path": "a"},
    }
    results = [
        "a.txt\n[stderr]\nslow\n[Exit code 2]\n[Timed out]",
        "/home",
        "[The call's status is failed.]\nLocked.",
    ]
    expected = [
        assistant(None, tool_calls=[{"function": {"name": n, "arguments": a}} for n, a in calls.items()]),
        *({"role": "tool", "content": result} for result in results),
    ]
    assert from_responses(front, input=items) == from_chat(front, messages=expected)


def test_a_custom_tool_reads_the_same_in_chat_and_responses(front):
    grammar = {"syntax": "regex", "definition": "a+"}
    used = {"name": "edit", "input": "aa"}
    by_chat = from_chat(
        front,
        messages=[assistant(None, tool_calls=[{"type": "custom", "custom": used}])],
        tools=[
            {"type": "custom", "custom": {"name": "edit", "format": {"type": "grammar", "grammar": grammar}}}
        ],
        tool_choice={"type": "custom", "custom": {"name": "edit"}},
    )
    assert by_chat == from_responses(
        front,
        input=[{"type": "custom_tool_call", **used}],
        tools=[{"type": "custom", "name": "edit", "format": {"type": "grammar", **grammar}}],
    )
