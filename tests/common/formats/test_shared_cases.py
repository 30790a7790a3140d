"""The model-labelled cases of tests/cases/output_parsing.json."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest

from fourstroke.common.formats import GLM
from fourstroke.v1.detok_pb2 import THINKING_OPEN
from fourstroke.v1.request_pb2 import FINISH_END_TOKEN, FINISH_LENGTH, FINISH_STOP_STRING
from tests.detok.helpers import gather, parse, stream, with_tools

CASES = json.loads((Path(__file__).parents[2] / "cases/output_parsing.json").read_text("utf-8"))["cases"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case_gives_its_message_however_it_is_split(case):
    decoding = with_tools(
        {tool["function"]["name"]: tool["function"].get("parameters") for tool in case["tools"]},
        tool_format=GLM if case["tools"] else None,
        thinking=THINKING_OPEN if case["thinking"] else None,
        stop=case.get("stop"),
    )
    cut = case["ended_by"] == "length"
    message = parse(case["output"], decoding, cut)

    ended = "tool_calls" if message.calls else "stop"
    reasons = {FINISH_STOP_STRING: "stop", FINISH_LENGTH: "length", FINISH_END_TOKEN: ended}
    found = {
        "reasoning": message.reasoning.strip() or None,
        "content": message.content.strip() or None,
        "tool_calls": [{"name": name, "arguments": arguments} for name, arguments in message.calls],
        "finish_reason": reasons[message.finish],
    }
    # As JSON, because Python holds 1, 1.0 and True equal.
    assert json.dumps(found, sort_keys=True) == json.dumps(case["expect"], sort_keys=True)

    data, generator = case["output"].encode(), random.Random(0)
    for _ in range(5):
        borders = sorted({0, len(data), *generator.choices(range(len(data)), k=len(data) // 5)})
        assert gather(stream([data[start:end] for start, end in pairwise(borders)], decoding, cut)) == message
