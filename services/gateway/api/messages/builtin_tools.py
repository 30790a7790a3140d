"""Tools that Anthropic defines and the client runs. Any model but Claude needs their schemas."""

import re
from typing import NamedTuple

from fourstroke.gateway.api.tools import described, object_schema
from fourstroke.gateway.protocol.jsontext import Json


class Builtin(NamedTuple):
    name: str
    description: str
    parameters: Json


_BASH = Builtin(
    "bash",
    "Run a command in a bash session, which keeps its directory and variables between calls.",
    object_schema(
        {},
        command=described("string", "The command. Needed unless restart is true."),
        restart=described("boolean", "Start a fresh session instead."),
    ),
)
_EDITS = ["view", "create", "str_replace", "insert"]
_EDITING = {
    "view_range": described("array", "For view: the first and last line, from 1. -1 is the end.", "integer"),
    "file_text": described("string", "For create: the whole text of the file."),
    "old_str": described("string", "For str_replace: the exact text to replace, which must occur once."),
    "new_str": described("string", "For str_replace: what takes its place."),
    "insert_line": described("integer", "For insert: the line after which to insert. 0 is the beginning."),
}
_INSERT_TEXT = described("string", "For insert: the text.")
_EDITOR_ABOUT = "View a file or a folder, create a file, or edit one."
_PATH = described("string", "The path of the file or folder.")


def _command(*commands: str) -> Json:
    return {"command": {"type": "string", "enum": list(commands)}}


_MEMORY = Builtin(
    "memory",
    "Keep notes that outlast this conversation, as files under /memories. Look there before each task.",
    object_schema(
        _command(*_EDITS, "delete", "rename"),
        path=described("string", "For all but rename: a path that begins with /memories."),
        **_EDITING,
        insert_text=_INSERT_TEXT,
        old_path=described("string", "For rename: the present path."),
        new_path=described("string", "For rename: the new path."),
    ),
)


def describe_builtin(kind: str) -> Builtin | None:
    if not (dated := re.fullmatch(r"(bash|memory|text_editor)_(\d{8})", kind)):
        return None
    return {"bash": _BASH, "memory": _MEMORY}.get(dated[1]) or _editor(dated[2])


def _editor(date: str) -> Builtin:
    """Its versions differ in their name, in undo_edit, and in where an insertion's text goes."""
    undoes = date < "20250429"
    if date < "20250728":
        inserted = {"new_str": described("string", "For str_replace and insert: the new text.")}
    else:
        inserted = {"insert_text": _INSERT_TEXT}
    required = _command(*_EDITS, *(["undo_edit"] if undoes else [])) | {"path": _PATH}
    name = "str_replace_editor" if undoes else "str_replace_based_edit_tool"
    return Builtin(name, _EDITOR_ABOUT, object_schema(required, **_EDITING | inserted))
