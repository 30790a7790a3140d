"""Llama 3's tool calls: a bare {"name": NAME, "parameters": {K: V}}, perhaps after <|python_tag|>."""

from fourstroke.common.formats.base import CallSink, ToolFormat
from fourstroke.common.scanning.json_objects import JsonReader
from fourstroke.common.scanning.scanner import SPACE, Read, Scanner


class LlamaFormat(ToolFormat):
    number = 6
    parser_names = ("llama3_json", "llama4_json")

    opener = ""
    before_name = '{"name": "'
    after_name = '", "parameters": '
    after_arguments = "}"
    one_call_per_turn = True

    openers = ("<|python_tag|>",)
    trailers = (";",)

    def is_written_by(self, template: str) -> bool:
        return "ipython" in template and '"parameters": ' in template

    def read_call(self, scanner: Scanner, opener: str, call: CallSink) -> Read[str]:
        reader = JsonReader(scanner)
        name, early_members = yield from reader.read_head()
        # Without the tag, only an offered name and its arguments tell a call from an answer in JSON.
        if not name or not (opener or name in call.schemas):
            return ""
        follow = early_members is None and (yield from reader.take_arguments_key())
        if early_members is None and not (follow or opener):
            return ""
        call.open_call(name)
        call.write_arguments(early_members or "")
        stray = (yield from reader.copy_arguments(call.write_arguments)) if follow else ""
        yield from scanner.take_run(SPACE)
        yield from scanner.take("}")
        return stray
