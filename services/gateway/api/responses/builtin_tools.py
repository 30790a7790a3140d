"""Tools that OpenAI defines and the client runs. Their calls are items of their own types."""

from typing import NamedTuple

from fourstroke.gateway.api.tools import described, object_schema
from fourstroke.gateway.protocol.jsontext import Json

_TIMEOUT = described("integer", "How long to wait, in milliseconds.")
_DIFF = (
    "To create a file: its lines, each after a +. To update one: hunks that open with a line @@, in which a "
    "line begins with a space if it stays, with - if it goes and with + if it is new. To delete one: empty."
)


class BuiltinTool(NamedTuple):
    description: str
    parameters: Json
    field: str  # of the call's item, which holds the arguments
    implied: Json  # what that field needs besides, and the model need not write


BUILTIN_TOOLS = {
    "shell": BuiltinTool(
        "Run shell commands, and get each one's output and exit code.",
        object_schema(
            {"commands": described("array", "The command lines, in order.", "string")},
            timeout_ms=_TIMEOUT,
            max_output_length=described("integer", "The most characters of output to return."),
        ),
        "action",
        {},
    ),
    "local_shell": BuiltinTool(
        "Run a program, and get its output.",
        object_schema(
            {"command": described("array", 'The program and its arguments: ["bash", "-c", "ls"].', "string")},
            working_directory=described("string", "Where to run it."),
            timeout_ms=_TIMEOUT,
        ),
        "action",
        {"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltinTool(
        "Create, update or delete one file.",
        object_schema(
            {
                "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
                "path": described("string", "The file's path."),
                "diff": described("string", _DIFF),
            }
        ),
        "operation",
        {},
    ),
    "tool_search": BuiltinTool(
        "Search for further tools.",
        object_schema({"query": described("string", "What the tools should do.")}),
        "arguments",
        {},
    ),
}
