"""Calls as each model's published template or encoder writes them, apart from the code under test."""

import json

from fourstroke.common.formats import BY_PARSER_NAME

NAMES = ("glm47", "hermes", "deepseek_v3", "deepseek_v31", "deepseek_v32", "llama3_json")
BY_PARSER = {name: BY_PARSER_NAME[name] for name in NAMES}
DSML, LLAMA = BY_PARSER["deepseek_v32"], BY_PARSER["llama3_json"]


def spell(tool_format, *calls):
    """Each call is a name and its arguments."""
    before, write, between, after = _WRITERS[tool_format.parser_names[0]]
    return before + between.join(write(*call) for call in calls) + after


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _bare(value):
    return value if isinstance(value, str) else _json(value)


def _glm(name, arguments):
    members = (f"<arg_key>{k}</arg_key><arg_value>{_bare(v)}</arg_value>" for k, v in arguments.items())
    return f"<tool_call>{name}{''.join(members)}</tool_call>"


def _hermes(name, arguments):
    return f"<tool_call>\n{_json({'name': name, 'arguments': arguments})}\n</tool_call>"


def _v3(name, arguments):
    fenced = f"```json\n{_json(arguments)}\n```"
    return f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n{fenced}<｜tool▁call▁end｜>"


def _v31(name, arguments):
    return f"<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{_json(arguments)}<｜tool▁call▁end｜>"


def _v32(name, arguments):
    members = "\n".join(
        f'<｜DSML｜parameter name="{k}" string="{_json(isinstance(v, str))}">{_bare(v)}</｜DSML｜parameter>'
        for k, v in arguments.items()
    )
    return f'<｜DSML｜invoke name="{name}">\n{members}\n</｜DSML｜invoke>'


def _llama(name, arguments):
    return _json({"name": name, "parameters": arguments})


_WRITERS = {
    "glm45": ("", _glm, "", ""),
    "hermes": ("", _hermes, "\n", ""),
    "deepseek_v3": ("<｜tool▁calls▁begin｜>", _v3, "\n", "<｜tool▁calls▁end｜>"),
    "deepseek_v31": ("<｜tool▁calls▁begin｜>", _v31, "", "<｜tool▁calls▁end｜>"),
    "deepseek_v32": ("<｜DSML｜function_calls>\n", _v32, "\n", "\n</｜DSML｜function_calls>"),
    "llama3_json": ("", _llama, "; ", ""),
}
