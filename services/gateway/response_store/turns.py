"""What a response added to its conversation, as items of the Responses API."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fourstroke.gateway.protocol.jsontext import Json, dump_json, parse_json


class StoredTurn(NamedTuple):
    inputs: list[Json]
    outputs: list[Json]


class TurnRecord(NamedTuple):
    """The last outputs stand apart, since clients that refer to them may have sent long inputs."""

    messages: bytes  # empty if it was not loaded
    outputs: bytes  # empty if release 0.1.0 stored it


def write_turns(turns: Sequence[StoredTurn]) -> TurnRecord:
    *earlier, last = turns
    entries = [turn._asdict() for turn in (*earlier, StoredTurn(last.inputs, []))]
    return TurnRecord(dump_json(entries), dump_json(last.outputs))


def read_turns(record: TurnRecord) -> list[StoredTurn]:
    turns = _read_messages(record.messages) if record.messages else [StoredTurn([], [])]
    if record.outputs:
        turns[-1].outputs.extend(parse_json(record.outputs))
    return turns


def _read_messages(data: bytes) -> list[StoredTurn]:
    entries = parse_json(data)
    if "inputs" in entries[0]:
        return [StoredTurn(**entry) for entry in entries]
    *asked, answer = entries  # release 0.1.0 stored messages
    return [StoredTurn([item for message in asked for item in _as_items(message)], list(_as_items(answer)))]


def _as_items(message: Json) -> Iterator[Json]:
    done, text = {"status": "completed"}, message["content"]
    if message["role"] == "tool":
        yield done | {"type": "function_call_output", "call_id": message["call_id"], "output": text}
        return
    if message["reasoning"]:
        thought = {"type": "reasoning_text", "text": message["reasoning"]}
        yield {"type": "reasoning", "summary": [], "content": [thought]}
    if text or not (message["reasoning"] or message["calls"]):
        is_answer = message["role"] == "assistant"
        part: Json = {"type": "output_text", "annotations": []} if is_answer else {"type": "input_text"}
        yield done | {"type": "message", "role": message["role"], "content": [part | {"text": text}]}
    for call in message["calls"]:
        arguments = json.dumps(call["arguments"], ensure_ascii=False)
        yield done | {
            "type": "function_call",
            "call_id": call["id"],
            "name": call["name"],
            "arguments": arguments,
        }
