"""Runs text through a decoder whose tokens are the pieces of that text."""

import json
from dataclasses import dataclass, field

from fourstroke.common.formats import GLM
from fourstroke.detok.detokenizer import IncrementalDetokenizer
from fourstroke.detok.vocabulary import OutputVocabulary
from fourstroke.v1.detok_pb2 import Decoding
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, FINISH_LENGTH, Progress

END = 10**6  # a special token


@dataclass
class Message:
    reasoning: str = ""
    content: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments), complete ones only
    cut_call: tuple | None = None  # (name, fragments so far)
    finish: int = 0
    stop_string: str = ""

    def add(self, delta):
        assert not self.finish
        self.finish, self.stop_string = delta.progress.finish, delta.stop_string
        for piece in delta.pieces:
            kind = piece.WhichOneof("kind")
            assert (self.cut_call is not None) == (kind in ("call_arguments", "call_end"))
            self.reasoning += piece.reasoning
            self.content += piece.content
            if kind == "call_name":
                self.cut_call = (piece.call_name, "")
            elif kind == "call_arguments":
                self.cut_call = (self.cut_call[0], self.cut_call[1] + piece.call_arguments)
            elif kind == "call_end":
                arguments = json.loads(self.cut_call[1], parse_constant=_refuse)
                self.calls.append((self.cut_call[0], arguments))
                self.cut_call = None


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def with_tools(schemas=None, tool_format=GLM, **settings):
    schemas = {name: json.dumps(schema) for name, schema in (schemas or {}).items()}
    return Decoding(tool_format=tool_format and tool_format.number, tool_schemas=schemas, **settings)


def decoder_of(pieces, decoding):
    """A decoder for which token i spells pieces[i]."""
    table = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    return IncrementalDetokenizer(OutputVocabulary(table, table, frozenset([END])), decoding)


def stream(pieces, decoding, cut=False):
    """One delta for each piece, and one for the finish."""
    decoder = decoder_of(pieces, decoding)
    log = [Progress(tokens=[token]) for token in range(len(pieces))]
    log.append(Progress(finish=FINISH_LENGTH) if cut else Progress(tokens=[END], finish=FINISH_END_TOKEN))
    for progress in log:
        yield (delta := decoder.feed(progress))
        if delta.progress.finish:
            return


def gather(deltas):
    message = Message()
    for delta in deltas:
        message.add(delta)
    return message


def parse(text, decoding, cut=False):
    """The message that `text` spells, which must be the same whole and byte by byte."""
    whole = gather(stream([text], decoding, cut))
    assert gather(stream([bytes([byte]) for byte in text.encode()], decoding, cut)) == whole
    return whole
