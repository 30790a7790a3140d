"""A stored item reads as it did when it was sent."""

from fourstroke.gateway.api.responses.body import InputTokensBody
from fourstroke.gateway.api.responses.input import ResponsesInput
from fourstroke.gateway.api.sealing import seal
from fourstroke.gateway.protocol.jsontext import dump_json
from fourstroke.gateway.response_store import History
from fourstroke.gateway.response_store.turns import StoredTurn, read_turns, write_turns
from tests.gateway.toy import assistant, text, user

PARTS = [
    text("1"),
    {"type": "refusal", "refusal": "No."},
    {"type": "input_image", "image_url": "data:image/png;base64,AAAA"},
    {"type": "input_audio", "data": "AAAA"},
    {"type": "input_file", "filename": "a.txt", "file_data": "SGk="},
    {"type": "input_file", "file_data": "AAAA"},
    {"type": "document", "source": {"type": "content", "content": [text("2")]}},
    {"type": "tool_reference", "tool_name": "found"},
    {"type": "novel", "read": 3},
    {"type": "redacted_thinking", "data": "AAAA"},
]
ITEMS = [
    user(PARTS),
    {"type": "reasoning", "encrypted_content": seal("Hm.")},
    assistant([*PARTS, {"type": "thinking", "thinking": "More."}]),
    {"type": "function_call", "call_id": "f", "name": "run", "namespace": "n", "arguments": {"a": 2**70}},
    {"type": "custom_tool_call", "call_id": "c", "name": "edit", "input": "raw"},
    {"type": "shell_call", "call_id": "s", "action": {"commands": ["ls"]}},
    {"type": "local_shell_call", "call_id": "l", "action": "not an object"},
    {"type": "tool_search_call", "call_id": "t", "arguments": {"query": "q"}},
    {"type": "tool_search_output", "call_id": "t", "tools": [{"name": "found"}, {"type": "mcp"}]},
    {"type": "local_shell_call_output", "id": "l", "output": "/home"},
    {"type": "shell_call_output", "call_id": "s", "output": [{"outcome": {"type": "timeout"}}]},
    {"type": "function_call_output", "call_id": "f", "output": PARTS},
    {"type": "agent_message", "author": "a", "content": "Task."},
    {"type": "additional_tools", "tools": [{"type": "shell"}]},
    {"type": "configuration_update", "reasoning": {"effort": "low"}, "text": {"verbosity": "low"}},
    {"type": "web_search_call", "id": "w", "action": {"query": "sea"}},
    {"type": "image_generation_call", "id": "i", "result": "AAAA"},
    {"type": "clock_call", "call_id": "k"},
    {"type": "clock_call_output", "call_id": "k", "output": "noon"},
    {"type": "novel", "stored": [1]},
]


def test_every_kind_of_item_survives_being_stored(front):
    sent = ResponsesInput(front.parse(InputTokensBody, {"input": ITEMS}), None, {})
    data = write_turns([StoredTurn(sent.stored("resp_1"), [])])
    continued = ResponsesInput(InputTokensBody(), History("resp_1", read_turns(data)), {})
    assert dump_json(continued.conversation()) == dump_json(sent.conversation())
    assert b"AAAA" not in b"".join(data)
