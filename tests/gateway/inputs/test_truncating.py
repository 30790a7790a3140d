"""What is left of a prompt that may be shortened."""

import pytest

from fourstroke.gateway.inputs.truncating import cut_tokens, drop_oldest
from fourstroke.gateway.protocol.request import Conversation, Message

ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def kept(names, most):
    conversation = Conversation([Message(ROLES[name[0]], name) for name in names.split()])
    shortened = drop_oldest(conversation, lambda each: len(each.messages) <= most)
    return " ".join(message.content for message in shortened.messages)


@pytest.mark.parametrize(
    ("most", "expected"),
    [
        (11, "s u1 a1 t1 a2 u2 a3 t3 t4 a4 t5"),
        (10, "s u2 a3 t3 t4 a4 t5"),
        (6, "s u2 a4 t5"),
        (1, "s u2 a4 t5"),
    ],
)
def test_turns_go_first_then_steps_and_never_the_task(most, expected):
    assert kept("s u1 a1 t1 a2 u2 a3 t3 t4 a4 t5", most) == expected


def test_a_growing_conversation_keeps_its_beginning_for_several_turns():
    left = [kept(" ".join(f"u{n} a{n}" for n in range(turns)), 80).split() for turns in range(100, 164)]
    assert all(60 <= len(names) <= 80 for names in left)
    assert len({names[0] for names in left}) <= 9


@pytest.mark.parametrize(
    ("most", "side", "frame", "expected"),
    [
        (3, "left", (0, 0), [3, 4, 5]),
        (3, "right", (0, 0), [0, 1, 2]),
        (3, "left", (1, 1), [0, 4, 5]),
        (3, "right", (1, 1), [0, 1, 5]),
        (1, "left", (1, 1), [5]),
        (9, "left", (1, 0), [0, 1, 2, 3, 4, 5]),
    ],
)
def test_a_cut_spares_the_tokenizers_own_tokens(most, side, frame, expected):
    assert cut_tokens(list(range(6)), most, side, *frame) == expected
