"""Results stand at their calls, and text parts stay apart."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fourstroke.gateway.inputs.prompts.parts import find_part_separator
from fourstroke.gateway.inputs.tidying import tidy
from fourstroke.gateway.protocol.request import Conversation, FunctionCall, Message


def calls(*ids):
    return Message("assistant", " ".join(ids), calls=[FunctionCall(name, "run", {}) for name in ids])


def result(call_id, text=None):
    return Message("tool", text or call_id.upper(), call_id=call_id)


def tidied(*messages, **fields):
    return [message.content for message in tidy(Conversation(messages, **fields), "").messages]


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.randoms())
def test_each_result_goes_to_its_call_however_late_it_comes(sizes, rng):
    sent, expected, pending = [], [], []
    for turn, size in enumerate(sizes):
        ids = [f"t{turn}c{place}" for place in range(size)]
        sent += [calls(*ids), Message("user", "Meanwhile.")]
        expected += [" ".join(ids), *map(str.upper, ids), "Meanwhile."]
        pending += ids
        rng.shuffle(pending)
        for _ in range(rng.randint(0, len(pending)) if turn < len(sizes) - 1 else len(pending)):
            sent.append(result(pending.pop()))
    assert tidied(*sent) == expected


def test_a_missing_or_doubled_result_shifts_no_other():
    assert tidied(calls("a", "b", "c"), result("b"))[1:] == ["[No result was sent for this call.]", "B"]
    assert tidied(calls("a", "b"), result("a"), result("b"), result("a", "More"))[1:] == ["A\nMore", "B"]


def test_results_without_a_usable_id_keep_their_order():
    assert tidied(calls("a", "b", "c"), result("c"), result("", "1"), result("x"))[1:] == ["1", "X", "C"]
    turn = [calls("same", "same"), result("same", "1"), result("same", "2")]
    assert tidied(*turn, *turn) == ["same same", "1", "2"] * 2
    assert tidied(result("x"), Message("user", "Hi"), result("y")) == ["X", "Hi", "Y"]


def test_verbosity_is_asked_for_in_the_system_message():
    system, user = Message("system", "Act."), Message("user", "Hi")
    assert tidied(system, user, verbosity="low") == ["Act.\n\nKeep your answers brief.", "Hi"]
    assert tidied(user, verbosity="high") == ["Give full and detailed answers.", "Hi"]
    assert tidied(user, verbosity="medium") == ["Hi"]


@pytest.mark.parametrize(
    ("write", "separator"),
    [
        (lambda content: "<user>" + content, "\n"),
        (str, "\n"),
        (lambda content: "".join(part["text"] for part in content), ""),
        (lambda content: "\n\n".join(part["text"] for part in content), "\n\n"),
    ],
)
def test_parts_are_joined_as_the_template_would_or_by_a_new_line(write, separator):
    assert find_part_separator(lambda variables: write(variables["messages"][0]["content"])) == separator
