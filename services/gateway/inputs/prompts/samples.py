"""Small conversations, which show what a template does when they are rendered at the start."""

from fourstroke.gateway.protocol.request import FunctionCall, Message

RULES, QUESTION, THOUGHT, ANSWER, VALUE, NEXT = (f"sample{letter}text" for letter in "ABCDEF")
_CALL_ID = "call00001"  # some templates insist on nine characters
_KEY = {"type": "string", "description": "A key."}

TOOL = {
    "name": "f",
    "description": "A tool.",
    "parameters": {"type": "object", "properties": {"key": _KEY}, "required": ["key"]},
}
ASKED = [Message("user", QUESTION)]
ANSWERED = [*ASKED, Message("assistant", ANSWER)]
CALLING = [*ASKED, Message("assistant", ANSWER, THOUGHT, [FunctionCall(_CALL_ID, "f", {"key": VALUE})])]
RESULT = Message("tool", NEXT, call_id=_CALL_ID)
