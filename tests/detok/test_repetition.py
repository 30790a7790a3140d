"""An output ends at its first loop, however its tokens are grouped."""

import random

import pytest

from fourstroke.v1.detok_pb2 import Decoding, RepetitionDetection
from fourstroke.v1.request_pb2 import FINISH_LENGTH, FINISH_REPETITION, FINISH_STOP_STRING, Progress, Score
from tests.detok.helpers import decoder_of


def read(text, group, smallest, largest, count, **fields):
    rule = RepetitionDetection(min_pattern_size=smallest, max_pattern_size=largest, min_count=count)
    decoder, said = decoder_of(map(chr, range(128)), Decoding(repetition_detection=rule, **fields)), ""
    for start in range(0, len(text), group):
        tokens, finish = text[start : start + group].encode(), FINISH_LENGTH * (start + group >= len(text))
        delta = decoder.feed(Progress(tokens=list(tokens), scores=[Score()] * len(tokens), finish=finish))
        said += "".join(piece.content for piece in delta.pieces)
        assert len(delta.progress.scores) == len(delta.progress.tokens)
        if delta.progress.finish:
            break
    return said, start + len(delta.progress.tokens), delta.progress.finish


def test_against_the_definition():
    generator, loops = random.Random(0), 0
    for _ in range(500):
        text = "".join(generator.choices("ab", k=generator.randint(1, 30)))
        smallest, largest = sorted(generator.choices(range(1, 5), k=2))
        count, least = generator.randint(2, 4), generator.choice([0, 10])
        ends = [
            end
            for end in range(least, len(text))
            for size in range(smallest, largest + 1)
            if end >= size and text[:end].endswith(text[end - size : end] * count)
        ]
        expected = (text[: ends[0]], ends[0], FINISH_REPETITION) if ends else (text, len(text), FINISH_LENGTH)
        assert read(text, generator.randint(1, 9), smallest, largest, count, min_tokens=least) == expected
        loops += bool(ends)
    assert 100 < loops < 400


@pytest.mark.parametrize("group", [1, 9])
def test_with_stop_strings(group):
    assert read("xyaaaz", group, 1, 1, 3, stop=["ya"]) == ("x", 3, FINISH_STOP_STRING)
    assert read("xyaaaz", group, 1, 1, 3, stop=["az"]) == ("xyaaa", 5, FINISH_REPETITION)
